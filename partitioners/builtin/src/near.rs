/// The candidates that `typed` could be a slip for, nearest first and at most three.
pub(crate) fn near_names<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    let typed = typed.to_lowercase();
    let tail = |name: &str| name.rsplit('.').next().unwrap_or(name).to_owned();
    let mut scored: Vec<(f64, &str)> = candidates
        .into_iter()
        .map(|candidate| {
            let lower = candidate.to_lowercase();
            let whole = strsim::normalized_damerau_levenshtein(&typed, &lower);
            let ending = strsim::normalized_damerau_levenshtein(&tail(&typed), &tail(&lower));
            (whole.max(ending) + whole.min(ending) / 10.0, candidate)
        })
        .filter(|(score, _)| *score >= 0.65)
        .collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)));
    scored.dedup_by_key(|(_, name)| *name);
    scored.into_iter().take(3).map(|(_, name)| name).collect()
}
