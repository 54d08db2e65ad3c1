//! Artifacts as each release wrote them. `corpus/store_artifacts.py` made the files, which are never written again.
//!
//! Each case holds `whole.dpt`, `cut.dpt` with some ops left outside the delegates, and perhaps `cuda.dpt`.

use depute::ir::Storage;
use depute::runtime::{Error, artifact};
use depute::{Backends, Program};
use depute_tests::{Case, case, fixture, lower, reloaded, unpack};
use once_cell::sync::Lazy;

/// By format version, from 1.
static STORED: Lazy<Vec<Vec<Case>>> =
    Lazy::new(|| (1..=artifact::FORMAT_VERSION).map(|version| unpack(&format!("format-{version}.tar.xz"))).collect());

fn format_of(file: &Storage) -> usize {
    file.bytes().unwrap()[8].into()
}

/// Every stored artifact of this name, with the case that has PyTorch's answers for it.
fn stored(file: &str) -> Vec<(&'static Case, Program)> {
    let mut all = Vec::new();
    for (index, folders) in STORED.iter().enumerate() {
        let before = all.len();
        for folder in folders {
            let Some(bytes) = folder.files.get(file) else { continue };
            assert_eq!(format_of(bytes), index + 1);
            artifact::check_weights(bytes).unwrap();
            all.push((case(&folder.name), artifact::read(bytes).unwrap()));
        }
        assert!(all.len() >= before + 5, "format {} has too few of {file}", index + 1);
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

#[test]
fn a_blob_from_a_later_backend_asks_for_an_upgrade() {
    let program = lower(&case("linear-sin-linear").program(), &["cpu"]);
    let graph = depute::ir::rewrite(program.graph(), |rewriter, node| {
        let Some(delegate) = node.as_delegate() else { return rewriter.keep(node).map(drop) };
        let mut later = depute::ir::Delegate::clone(delegate);
        later.compiled.version += 1;
        let operands = node.operands().iter().map(|id| rewriter.get(*id)).collect::<Result<_, _>>()?;
        let call = rewriter.builder().call_delegate(later.into(), operands);
        rewriter.replace(node.id(), call);
        Ok(())
    });
    let later = reloaded(&program.with_graph(graph.unwrap()).unwrap());
    assert!(matches!(Backends::default().runtime().load(&later), Err(Error::NeedsUpgrade { .. })));
}
