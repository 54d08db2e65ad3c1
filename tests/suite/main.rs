//! The end-to-end tests, as one program so that they link once.

mod allocations;
mod answers;
mod artifacts;
mod corners;
mod cuda;
mod damage;
mod decomposition;
mod delegation;
mod effects;
mod file_forms;
#[cfg(unix)]
mod forks;
mod growth;
mod interrupts;
mod operators;
#[cfg(unix)]
mod overwritten_files;
mod placement;
mod plugins;
mod random_programs;
mod random_regions;
mod sessions;
mod sharding;
mod splitting;
mod standin;
mod surface;
mod text_form;
mod verification;

/// Compares text with its file in the top-level `snapshots` folder.
fn snapshot(name: &str, text: impl ToString) {
    insta::with_settings!({snapshot_path => "../../snapshots", prepend_module_to_snapshot => false, omit_expression => true}, {
        insta::assert_snapshot!(name, text.to_string());
    });
}

/// The same cases on every run.
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
