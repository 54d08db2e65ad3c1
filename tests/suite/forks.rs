//! Sessions in a forked child. `tests/python/test_host.py` has those that another thread was calling.

use std::panic::{AssertUnwindSafe, catch_unwind};

use depute::Backends;
use depute_tests::{assert_close, case, lower, run};

use crate::standin::standin;

/// Fails if `work` panics or hangs in a child.
fn in_child(work: impl FnOnce()) {
    const SECONDS_OF_A_HANG: u32 = 300;
    // SAFETY: the child runs `work` alone, and never returns to the test harness.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(SECONDS_OF_A_HANG);
            libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into());
        }
        let mut status = -1;
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        assert_eq!(status, 0);
    }
}

#[test]
fn a_session_with_threads_runs_and_is_dropped_in_a_child() {
    let case = case("products-of-ragged-sizes");
    let program = lower(&case.program(), &["cpu"]);
    let module = Backends::default().runtime().load(&program).unwrap();
    let inputs = case.inputs(&program).remove(0);
    let expected = case.expected().remove(0);
    let [mut used, unused] = [(); 2].map(|()| module.session_with_threads(3).unwrap());
    run(&mut used, &inputs).unwrap();
    in_child(move || {
        for (actual, expected) in run(&mut used, &inputs).unwrap().iter().zip(&expected) {
            assert_close(actual.as_ref().unwrap(), expected.as_ref().unwrap(), "the child");
        }
        drop([used, unused]);
    });
}

#[test]
fn cuda_in_a_child_is_refused_with_the_way_out() {
    let Some(standin) = standin() else { return };
    let case = case("linear-sin-linear");
    let program = lower(&case.program(), &["cuda"]);
    let inputs = case.inputs(&program).remove(0);
    let backends = standin.backends();
    let mut session = backends.runtime().load(&program).unwrap().session().unwrap();
    run(&mut session, &inputs).unwrap();
    in_child(move || {
        let errors = [
            run(&mut session, &inputs).err(),
            session.module().session().err(),
            backends.runtime().load(&program).err(),
            standin.backends().runtime().load(&program).err(),
        ];
        for error in errors {
            assert!(error.unwrap().to_string().contains("load the model after the fork"));
        }
        let frees = ["cuMemFree_v2", "cuDevicePrimaryCtxRelease_v2", "cublasLtDestroy"];
        assert_eq!(standin.counting(frees, || drop((session, backends))), [0; 3]);
    });
}
