//! A generation under way.

use depute::generate::{self, Options};
use pyo3::prelude::*;

use crate::errors::{detached, exception};
use crate::package::Package;
use crate::session::{Session, interrupt};

/// The fields of [`Options`], as the items of a dict.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct GivenOptions {
    max_tokens: usize,
    temperature: f32,
    top_k: Option<usize>,
    top_p: f32,
    seed: Option<u64>,
    stop_tokens: Vec<i64>,
    start: usize,
    methods: Vec<String>,
}

#[pyclass(module = "depute._native")]
pub struct Generator(generate::Generator);

#[pymethods]
impl Generator {
    #[new]
    fn new(package: &Package, prompt: Vec<i64>, given: GivenOptions) -> PyResult<Generator> {
        let mut options = Options::default();
        options.max_tokens = given.max_tokens;
        options.temperature = given.temperature;
        options.top_k = given.top_k;
        options.top_p = given.top_p;
        options.seed = given.seed;
        options.stop_tokens = given.stop_tokens;
        options.start = given.start;
        options.methods = given.methods;
        generate::Generator::new(&package.package, &prompt, options).map(Generator).map_err(exception)
    }

    fn next_token(&mut self, py: Python<'_>, session: &Session, interruptible: bool) -> PyResult<Option<i64>> {
        let step = |session: &mut depute::runtime::Session| {
            session.set_interrupt(interrupt(interruptible));
            Ok(self.0.next_token(session))
        };
        detached(py, || session.0.with(step)?)
    }
}
