//! Fuzzes the reader that `DEPUTE_FUZZ` names. `run` starts it.

#![no_main]

use std::sync::OnceLock;

use depute_tests::hostile::{FileReader, READERS};
use depute_tests::mutation;
use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};

static READER: OnceLock<FileReader> = OnceLock::new();

/// Chooses the reader, and fills an empty corpus folder with real inputs.
fn start() {
    let [kind, corpus] = ["DEPUTE_FUZZ", "DEPUTE_CORPUS"].map(|name| std::env::var(name).expect(name));
    READER.get_or_init(|| READERS.iter().find(|(name, _)| *name == kind).expect("no such reader").1);
    if std::fs::read_dir(&corpus).unwrap().next().is_none() {
        for (number, seed) in mutation::seeds(&kind).iter().enumerate() {
            std::fs::write(format!("{corpus}/{number}"), seed).unwrap();
        }
    }
}

fuzz_target!(init: start(), |bytes: &[u8]| {
    let _ = READER.wait()(bytes);
});

fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    if seed.is_multiple_of(2) {
        return fuzzer_mutate(data, size, most);
    }
    let changed = mutation::damaged(&data[..size], seed.into());
    let size = changed.len().min(most);
    data[..size].copy_from_slice(&changed[..size]);
    size
});
