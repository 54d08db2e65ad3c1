//! The end-to-end tests, as one program so that they link once.

mod allocations;
mod answers;
mod artifacts;
mod backend_kit;
mod c_header;
mod cached_attention;
mod corners;
mod cuda;
mod cuda_compilers;
mod cuda_kernels;
mod damage;
mod decomposition;
mod delegation;
mod effects;
mod experts;
mod families;
mod file_forms;
#[cfg(unix)]
mod forks;
mod generation;
mod growth;
mod identities;
mod integer_kernels;
mod interrupts;
mod joined_kernels;
mod lossy_weights;
mod meter;
mod methods;
mod npu_example;
mod operators;
#[cfg(unix)]
mod overwritten_files;
mod pickled_weights;
mod placement;
mod plugin_faults;
mod plugin_libraries;
mod plugins;
mod pte_files;
mod quantized_answers;
mod quantized_form;
mod quantized_groups;
mod quantized_verification;
mod random_ops;
mod random_programs;
mod random_regions;
mod sessions;
mod sharding;
mod splitting;
mod standin;
mod stored_formats;
mod surface;
mod text_form;
mod typed_kernels;
mod unused_weights;
mod verification;
mod whole_layers;

/// Compares text with its file in the top-level `snapshots` folder.
fn snapshot(name: &str, text: impl ToString) {
    let mut settings = insta::Settings::clone_current();
    settings.set_snapshot_path("../../snapshots");
    settings.set_prepend_module_to_snapshot(false);
    settings.set_omit_expression(true);
    settings.bind(|| insta::assert_snapshot!(name, text.to_string()));
}

/// The same cases on every run.
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
