use depute_tests::hostile::{FileReader, READERS};
use depute_tests::{fixture, mutation};

/// Whether the bytes were taken. A built-in backend's panic would come back as an error, so that is looked for.
fn survives(reader: FileReader, bytes: &[u8], context: &str) -> bool {
    let outcome = std::panic::catch_unwind(|| reader(bytes)).unwrap_or_else(|_| panic!("{context} panicked"));
    outcome.inspect_err(|error| assert!(!error.to_string().contains("panicked"), "{context}: {error}")).is_ok()
}

#[test]
fn ten_thousand_damaged_inputs_of_each_kind_are_taken_or_refused() {
    for (kind, reader) in READERS {
        let seeds = mutation::seeds(kind);
        let tried = |(bytes, seed): (&Vec<u8>, u64)| {
            survives(reader, &mutation::damaged(bytes, seed), &format!("{kind} {seed}"))
        };
        let taken = seeds.iter().cycle().zip(0..10_000).map(tried).filter(|taken| *taken).count();
        assert!((10..9_000).contains(&taken), "{kind}: {taken}");
    }
}

/// Each file's name starts with its kind.
#[test]
fn what_fuzzing_found_stays_harmless() {
    for path in std::fs::read_dir(fixture("hostile")).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_name().unwrap().to_str().unwrap();
        let (_, reader) = READERS.into_iter().find(|(kind, _)| name.starts_with(kind)).unwrap();
        survives(reader, &std::fs::read(&path).unwrap(), name);
    }
}
