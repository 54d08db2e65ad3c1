use depute::partitioners;
use pyo3::prelude::*;

use crate::errors::calling_or_unwind;
use crate::nodes;

#[pyclass(frozen, module = "depute._native")]
pub struct Pattern(pub partitioners::Pattern);

fn inner(patterns: &[PyRef<'_, Pattern>]) -> Vec<partitioners::Pattern> {
    patterns.iter().map(|pattern| pattern.0.clone()).collect()
}

#[pymethods]
impl Pattern {
    #[staticmethod]
    fn value(is_constant: bool) -> Pattern {
        Pattern(if is_constant { partitioners::Pattern::constant() } else { partitioners::Pattern::any() })
    }

    #[staticmethod]
    fn op(name: &str, operands: Vec<PyRef<'_, Pattern>>) -> Pattern {
        Pattern(partitioners::Pattern::op(name, inner(&operands)))
    }

    #[staticmethod]
    fn one_of(alternatives: Vec<PyRef<'_, Pattern>>) -> Pattern {
        Pattern(partitioners::Pattern::one_of(inner(&alternatives)))
    }

    fn when(&self, predicate: Py<PyAny>, gets_call: bool) -> Pattern {
        Pattern(self.0.clone().when(move |node| {
            calling_or_unwind(|py| {
                let shown = if gets_call { nodes::call(py, node.producer()) } else { nodes::value(py, node) }?;
                Ok(!shown.is_none() && predicate.bind(py).call1((shown,))?.is_truthy()?)
            })
        }))
    }

    fn in_either_order(&self) -> Pattern {
        Pattern(self.0.clone().in_either_order())
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}
