//! Chooses a token by its logits.

use super::Options;
use crate::{Error, Result};

pub(super) struct Sampler {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    random: fastrand::Rng,
    candidates: Vec<Candidate>,
}

#[derive(Clone, Copy)]
struct Candidate {
    token: u32,
    /// Its probability over that of the likeliest.
    weight: f32,
}

/// Equal ones go by their number, so that every order gives the same result.
fn likeliest_first(a: &Candidate, b: &Candidate) -> std::cmp::Ordering {
    b.weight.total_cmp(&a.weight).then(a.token.cmp(&b.token))
}

impl Sampler {
    pub fn new(options: &Options) -> Result<Sampler> {
        let &Options { temperature, top_k, top_p, seed, .. } = options;
        if !(0.0..f32::INFINITY).contains(&temperature) {
            return Err(Error::Usage(format!("`temperature` must be zero or more, not {temperature}")));
        }
        if top_k == Some(0) {
            return Err(Error::Usage("`top_k` must be at least 1".into()));
        }
        if !(0.0..=1.0).contains(&top_p) {
            return Err(Error::Usage(format!("`top_p` must lie between 0 and 1, not {top_p}")));
        }
        let random = seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed);
        Ok(Sampler { temperature, top_k: top_k.unwrap_or(usize::MAX), top_p, random, candidates: Vec::new() })
    }

    pub fn sample(&mut self, logits: &[f32]) -> Result<i64> {
        let greatest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        if !greatest.is_finite() || logits.iter().any(|logit| logit.is_nan()) {
            return Err(Error::Check("the model's logits are not finite, so no token can be chosen".into()));
        }
        if self.temperature == 0.0 {
            return Ok(logits.iter().position(|logit| *logit == greatest).unwrap_or_default() as i64);
        }
        let weights = logits.iter().map(|logit| ((logit - greatest) / self.temperature).exp());
        self.candidates.clear();
        self.candidates.extend(weights.zip(0..).map(|(weight, token)| Candidate { token, weight }));
        self.candidates.retain(|candidate| candidate.weight > 0.0);
        self.keep_top_k();
        self.keep_top_p();
        let drawn = self.random.f64() * self.total();
        Ok(self.candidates[self.reaching(drawn)].token.into())
    }

    fn keep_top_k(&mut self) {
        if self.top_k < self.candidates.len() {
            self.candidates.select_nth_unstable_by(self.top_k, likeliest_first);
            self.candidates.truncate(self.top_k);
            self.candidates.sort_unstable_by(likeliest_first);
        }
    }

    fn keep_top_p(&mut self) {
        if self.top_p == 1.0 {
            return;
        }
        let total = self.total();
        let top_p = f64::from(self.top_p);
        // Those below this cannot together make up the rest, so most of a vocabulary is never sorted.
        let least = ((1.0 - top_p) * total / self.candidates.len() as f64).min(1.0);
        self.candidates.retain(|candidate| f64::from(candidate.weight) >= least);
        self.candidates.sort_unstable_by(likeliest_first);
        self.candidates.truncate(self.reaching(top_p * total) + 1);
    }

    fn total(&self) -> f64 {
        self.candidates.iter().map(|candidate| f64::from(candidate.weight)).sum()
    }

    /// The first candidate at which the weights so far add up to `wanted`, or else the last.
    fn reaching(&self, wanted: f64) -> usize {
        let mut sum = 0.0;
        let reaches = |candidate: &Candidate| {
            sum += f64::from(candidate.weight);
            sum >= wanted
        };
        self.candidates.iter().position(reaches).unwrap_or(self.candidates.len() - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];

    /// Checks how often each token is drawn against `expected`, which need not add up to one.
    fn assert_draws(options: Options, expected: [f32; 5]) {
        const DRAWS: usize = 20_000;
        let mut sampler = Sampler::new(&Options { seed: Some(7), ..options }).unwrap();
        let mut counts = [0; 5];
        (0..DRAWS).for_each(|_| counts[sampler.sample(&PROBABILITIES.map(f32::ln)).unwrap() as usize] += 1);
        for (count, weight) in counts.into_iter().zip(expected) {
            let share = weight / expected.iter().sum::<f32>();
            let is_near = (count as f32 / DRAWS as f32 - share).abs() < 0.012;
            assert!(is_near && (count == 0) == (weight == 0.0), "{counts:?} for {expected:?}");
        }
    }

    #[test]
    fn each_option_shapes_the_distribution_as_in_transformers() {
        let warm = Options { temperature: 1.0, ..Options::default() };
        assert_draws(Options::default(), [0.0, 1.0, 0.0, 0.0, 0.0]);
        assert_draws(warm.clone(), PROBABILITIES);
        assert_draws(Options { temperature: 0.5, ..warm.clone() }, PROBABILITIES.map(|p| p * p));
        assert_draws(Options { top_k: Some(2), ..warm.clone() }, [0.0, 0.4, 0.0, 0.3, 0.0]);
        assert_draws(Options { top_p: 0.75, ..warm.clone() }, [0.0, 0.4, 0.0, 0.3, 0.15]);
        assert_draws(Options { top_p: 0.0, ..warm.clone() }, [0.0, 1.0, 0.0, 0.0, 0.0]);
        // The share is of what top-k has left.
        assert_draws(Options { top_k: Some(3), top_p: 0.75, ..warm }, [0.0, 0.4, 0.0, 0.3, 0.0]);
    }

    #[test]
    fn logits_that_choose_nothing_are_an_error() {
        let mut sampler = Sampler::new(&Options::default()).unwrap();
        assert_eq!(sampler.sample(&[f32::NEG_INFINITY, 1.0, 1.0]).unwrap(), 1);
        for logits in [&[][..], &[1.0, f32::NAN], &[f32::NEG_INFINITY], &[f32::INFINITY]] {
            assert!(sampler.sample(logits).is_err(), "{logits:?}");
        }
    }
}
