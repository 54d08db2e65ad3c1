//! Calls that their caller stops.

use std::time::Duration;

use depute::ir::{DType, Delegate, Sizes, TensorMut, TensorRef};
use depute::runtime::{BackendError, Context, Error, Executable, Loader, Prepared, Session};
use depute::{Backends, Tensor};
use depute_tests::{lower, run};

/// Writes `%x` into a cache, which a delegate does in place, and then goes on with `rest`, which makes `%y`.
fn after_a_cache_update(rest: &str) -> depute::Program {
    let text = format!(
        r#"%cache = state buffer "cache" [1.0, 2.0, 3.0] : f32[3]  %x = input : f32[1]
        %new = aten.slice_scatter.default(%cache, %x, 0, 1, 2)  %total = aten.sum.default(%new)
        {rest}  write %cache <- %new  return (%y)"#
    );
    let program = lower(&text.parse().unwrap(), &["cpu:op=slice_scatter"]);
    assert_eq!(program.graph().delegates()[0].compiled.overwrites.len(), 1);
    program
}

fn call(session: &mut Session, x: f64) -> Result<Vec<f64>, Error> {
    Ok(run(session, &[Tensor::from_values(DType::F32, &[1], &[x])?])?[0].to_vec()?)
}

fn cache(session: &mut Session) -> Vec<f64> {
    session.state().unwrap()[0].1.to_vec()
}

#[test]
fn an_endless_loop_is_stopped_and_the_session_goes_on() {
    let program = after_a_cache_update(
        "%loop = higher_order.while_loop(
            { %a = input : f32[]  %more = aten.gt.Scalar(%a, 10)  return (%more) },
            { %a = input : f32[]  %same = aten.abs.default(%a)  return (%same) }, [%total], [])
        %y = getitem(%loop, 0)",
    );
    let mut session = depute_tests::session(&program);
    session.set_interrupt(Some(Box::new(|| true)));
    assert!(matches!(call(&mut session, 100.0), Err(Error::Interrupted)));
    assert_eq!(cache(&mut session), [1.0, 2.0, 3.0]);

    session.set_interrupt(None);
    assert_eq!(call(&mut session, 5.0).unwrap(), [9.0]);
    assert_eq!(cache(&mut session), [1.0, 5.0, 3.0]);
}

#[test]
fn a_wish_that_comes_during_the_last_step_keeps_the_state() {
    let program = after_a_cache_update(r#"%y = opaque "mine.slow.default"("x" = %total) : f32[]"#);
    let runtime = Backends::default().runtime().clone().with_kernel("mine.slow", |_, _, _| {
        std::thread::sleep(Duration::from_millis(2));
        Ok(())
    });
    let mut session = runtime.load(&program).unwrap().session().unwrap();
    session.set_interrupt(Some(Box::new(|| true)));
    assert!(matches!(call(&mut session, 5.0), Err(Error::Interrupted)));
    assert_eq!(cache(&mut session), [1.0, 2.0, 3.0]);
}

/// Stands in for the CPU's loader, and runs until it is interrupted.
#[derive(Clone, Copy)]
struct Endless;

impl Loader for Endless {
    fn name(&self) -> &str {
        "cpu"
    }

    fn load(&self, _: &Delegate) -> Result<Box<dyn Executable>, BackendError> {
        Ok(Box::new(Endless))
    }
}

impl Executable for Endless {
    fn prepare(&self, _: &Sizes, _: usize) -> Result<Box<dyn Prepared>, BackendError> {
        Ok(Box::new(Endless))
    }
}

impl Prepared for Endless {
    fn run(&mut self, _: &[TensorRef<'_>], _: &mut [TensorMut<'_>], mut lent: Context<'_>) -> Result<(), BackendError> {
        loop {
            lent.check_interrupt()?;
        }
    }
}

#[test]
fn a_plugin_that_asks_is_stopped_and_not_blamed() {
    let program = after_a_cache_update("%y = aten.neg.default(%total)");
    let runtime = Backends::default().runtime().clone().with_backend(Endless);
    let mut session = runtime.load(&program).unwrap().session().unwrap();
    session.set_interrupt(Some(Box::new(|| true)));
    assert!(matches!(call(&mut session, 5.0), Err(Error::Interrupted)));
}
