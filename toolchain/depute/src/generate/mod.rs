//! Text generation with a language model whose key-value cache is its state.
//!
//! ```no_run
//! use depute::generate::{Options, generate};
//!
//! let package = depute::load_package("model.dpt")?;
//! let mut session = depute::Backends::default().runtime().load_package(&package)?.session_with_threads(4)?;
//! let mut options = Options::default();
//! options.temperature = 0.8;
//! options.stop_tokens = vec![0];
//! for token in generate(&mut session, &[504, 3575, 282], options)? {
//!     println!("{}", token?);
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A method takes tokens as `[1, length]`, may take their positions, and gives the logits first. The feature
//! `tokenizers` adds `generate_text`.

mod calls;
mod sampling;
#[cfg(feature = "tokenizers")]
mod text;

use depute_runtime::{Package, Session};

use crate::{Error, Result};
use calls::TokenMethod;
use sampling::Sampler;
#[cfg(feature = "tokenizers")]
pub use {text::generate_text, tokenizers};

/// How tokens are chosen, and when to stop. The default is greedy.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The most tokens to make. By default it is 256.
    pub max_tokens: usize,
    /// What the logits are divided by. At zero the likeliest token is always taken.
    pub temperature: f32,
    /// Samples only among so many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// Then samples only among the fewest likeliest whose probabilities add up to this.
    pub top_p: f32,
    /// One seed always gives the same draws, which are not PyTorch's. By default each generation has another.
    pub seed: Option<u64>,
    /// It ends at any of these, and does not give it.
    pub stop_tokens: Vec<i64>,
    /// The position of the prompt's first token, which is how many tokens of the cache are kept.
    pub start: usize,
    /// The methods that may be called. By default they are all that take tokens and give logits.
    pub methods: Vec<String>,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            max_tokens: 256,
            temperature: 0.0,
            top_k: None,
            top_p: 1.0,
            seed: None,
            stop_tokens: Vec::new(),
            start: 0,
            methods: Vec::new(),
        }
    }
}

/// The tokens that follow `prompt`, each made when it is asked for. It ends after an error.
pub fn generate<'a>(
    session: &'a mut Session,
    prompt: &[i64],
    options: Options,
) -> Result<impl Iterator<Item = Result<i64>> + use<'a>> {
    let mut generator = Some(Generator::new(session.module().package(), prompt, options)?);
    Ok(std::iter::from_fn(move || {
        let token = generator.as_mut()?.next_token(session);
        generator.take_if(|_| token.is_err());
        token.transpose()
    }))
}

/// A generation under way, for a caller that needs its session between tokens.
pub struct Generator {
    methods: Vec<TokenMethod>,
    /// A model that counts its own positions can be brought back to the first in no other way.
    needs_reset: bool,
    sampler: Sampler,
    stop_tokens: Vec<i64>,
    /// The tokens that the model has yet to see, and the position of the first.
    unseen: Vec<i64>,
    position: usize,
    tokens_left: usize,
    logits: Vec<f32>,
}

impl Generator {
    /// Fails if the options make no sense, or if the model is no language model with a cache.
    pub fn new(package: &Package, prompt: &[i64], options: Options) -> Result<Generator> {
        if prompt.is_empty() {
            return Err(Error::Usage("a prompt needs at least one token".into()));
        }
        if i32::try_from(options.start).is_err() {
            return Err(Error::Usage(format!("a prompt cannot start at the position {}", options.start)));
        }
        let methods = TokenMethod::all_of(package, &options.methods)?;
        // Another method, such as an encoder, may have left something in the state that must stay.
        let owns_state = methods.len() == package.methods().len();
        Ok(Generator {
            needs_reset: options.start == 0 && owns_state && !methods.iter().all(TokenMethod::takes_positions),
            methods,
            sampler: Sampler::new(&options)?,
            stop_tokens: options.stop_tokens,
            unseen: prompt.to_vec(),
            position: options.start,
            tokens_left: options.max_tokens,
            logits: Vec::new(),
        })
    }

    /// How many tokens the cache holds. The latest that was made is not yet among them.
    pub fn position(&self) -> usize {
        self.position
    }

    /// The next token, or `None` at the end. The session must be one of the same package.
    pub fn next_token(&mut self, session: &mut Session) -> Result<Option<i64>> {
        if self.tokens_left == 0 {
            return Ok(None);
        }
        if std::mem::take(&mut self.needs_reset) {
            session.reset()?;
        }
        while !self.unseen.is_empty() {
            let (method, count) = TokenMethod::best_for(&self.methods, self.unseen.len())?;
            method.call(session, &self.unseen[..count], self.position, &mut self.logits)?;
            self.unseen.drain(..count);
            self.position += count;
        }
        let token = self.sampler.sample(&self.logits)?;
        if self.stop_tokens.contains(&token) {
            self.tokens_left = 0;
            return Ok(None);
        }
        self.tokens_left -= 1;
        self.unseen.push(token);
        Ok(Some(token))
    }
}
