//! Artifacts as each release wrote them. `corpus/store_artifacts.py` made the files, which are never written again.
//!
//! Each case holds `whole.dpt`, `cut.dpt` with some ops left outside the delegates, and perhaps `cuda.dpt`.

use std::sync::Arc;

use depute::cpu::CpuBackend;
use depute::ir::{Compiled, NodeView, Options, Storage};
use depute::lower::{Declined, PluginError};
use depute::partitioners::CapabilityPartitioner;
use depute::runtime::artifact;
use depute::{Backend, Backends, Program};
use depute_tests::{Case, case, fixture, lower, quantized_case, reloaded, unpack};
use once_cell::sync::Lazy;

struct Stored {
    format: usize,
    folders: Vec<Case>,
    /// Gives the case of a folder's name.
    answers: fn(&str) -> &'static Case,
}

static STORED: Lazy<Vec<Stored>> = Lazy::new(|| {
    let floats = |format| Stored { format, folders: unpack(&format!("format-{format}.tar.xz")), answers: case };
    let quantized = Stored { format: 2, folders: unpack("format-2-quantized.tar.xz"), answers: quantized_case };
    (1..=artifact::FORMAT_VERSION as usize).map(floats).chain([quantized]).collect()
});

fn format_of(file: &Storage) -> usize {
    file.bytes().unwrap()[8].into()
}

/// Every stored artifact of this name, with the case that has PyTorch's answers for it.
pub fn stored(file: &str) -> Vec<(&'static Case, Program)> {
    let mut all = Vec::new();
    for Stored { format, folders, answers } in STORED.iter() {
        let before = all.len();
        for folder in folders {
            let Some(bytes) = folder.files.get(file) else { continue };
            assert_eq!(format_of(bytes), *format);
            artifact::check_weights(bytes).unwrap();
            all.push((answers(&folder.name), artifact::read(bytes).unwrap()));
        }
        assert!(all.len() >= before + 5, "format {format} has too few of {file}");
    }
    all
}

#[test]
fn stored_artifacts_give_pytorchs_answers_also_once_saved_again() {
    for (case, program) in ["whole.dpt", "cut.dpt"].into_iter().flat_map(stored) {
        case.check(&program);
        case.check(&reloaded(&program));
    }
}

/// The new file then holds blobs of two formats.
#[test]
fn stored_artifacts_can_be_lowered_further() {
    let mut with_more_delegates = 0;
    for (case, program) in stored("cut.dpt") {
        let further = reloaded(&lower(&program, &["cpu"]));
        case.check(&further);
        with_more_delegates += usize::from(further.graph().delegates().len() > program.graph().delegates().len());
    }
    assert!(with_more_delegates > 20, "{with_more_delegates}");
}

#[test]
fn stored_cuda_artifacts_give_pytorchs_answers() {
    let Some(standin) = crate::standin::standin() else { return };
    for (case, program) in stored("cuda.dpt") {
        case.check_on(standin.backends().runtime(), 1, &reloaded(&lower(&program, &["cpu"])));
    }
}

#[test]
fn a_stored_file_is_mapped_from_disk() {
    case("linear-sin-linear").check(&depute::load(fixture("format-1.dpt")).unwrap());
}

/// The CPU's compiler, as a later release might have it.
struct Later(CpuBackend);

impl Backend for Later {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn supports(&self, node: NodeView<'_>) -> Result<(), Declined> {
        self.0.supports(node)
    }

    fn compile(&self, region: &Program, options: &Options) -> Result<Compiled, PluginError> {
        let mut compiled = self.0.compile(region, options)?;
        compiled.version = 99;
        Ok(compiled)
    }
}

#[test]
fn a_blob_from_a_later_backend_asks_for_an_upgrade() {
    let partitioner = CapabilityPartitioner::new(Arc::new(Later(CpuBackend::default())));
    let lowered = depute::to_backend(&case("linear-sin-linear").program(), &partitioner).unwrap().program;
    let error = Backends::default().runtime().load(&reloaded(&lowered)).err().unwrap().to_string();
    assert!(error.contains("version 99") && error.contains("upgrade"), "{error}");
}
