//! Generation from text to text, through Hugging Face's `tokenizers`.

use depute_runtime::Session;
use tokenizers::Tokenizer;

use super::{Options, generate};
use crate::{Error, Result};

fn failure(cause: tokenizers::Error) -> Error {
    Error::Format(format!("the tokenizer failed: {cause}"))
}

/// The text that follows `prompt`, a piece at a time. A character that takes several tokens comes with the last.
pub fn generate_text<'a>(
    session: &'a mut Session,
    tokenizer: &'a Tokenizer,
    prompt: &str,
    options: Options,
) -> Result<impl Iterator<Item = Result<String>> + use<'a>> {
    let encoded = tokenizer.encode(prompt, options.start == 0).map_err(failure)?;
    // A token's text may depend on those before it, as its leading space does.
    let mut decoder = tokenizer.decode_stream(true);
    encoded.get_ids().iter().try_for_each(|token| decoder.step(*token).map(drop)).map_err(failure)?;
    let prompt: Vec<i64> = encoded.get_ids().iter().copied().map(i64::from).collect();
    let tokens = generate(session, &prompt, options)?;
    Ok(tokens.filter_map(move |token| token.and_then(|token| decoder.step(token as u32).map_err(failure)).transpose()))
}
