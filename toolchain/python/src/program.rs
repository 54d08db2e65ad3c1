//! A program, with the reports of the calls that lowered it.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use depute::explain::Explanation;
use depute::ir::{Buffer, DType, NodeKind, NodeView, Slot, Storage};
use depute::lower::{Mode, Report, to_backends, with_regions_as_pieces};
use pyo3::prelude::*;

use crate::backend::backends_with;
use crate::errors::{detached, exception};
use crate::nodes;
use crate::partitioner::partitioners;
use crate::tensors::Lent;

#[pyclass(frozen, module = "depute._native")]
pub struct Program {
    pub program: depute::Program,
    pub reports: Vec<Report>,
}

impl From<depute::Program> for Program {
    fn from(program: depute::Program) -> Program {
        Program { program, reports: Vec::new() }
    }
}

/// A slot's kind, its name, and its value if it is fixed.
type Described<'py> = (&'static str, String, Bound<'py, PyAny>);

/// `nodes` are the graph's inputs or outputs.
fn slots<'py, 'g>(
    py: Python<'py>,
    slots: &[Slot],
    nodes: impl Iterator<Item = NodeView<'g>>,
) -> PyResult<Vec<Described<'py>>> {
    let dtypes: Vec<_> = nodes.map(|node| node.tensor().map(|tensor| tensor.dtype)).collect();
    let slots = if slots.is_empty() { vec![Slot::Tensor; dtypes.len()] } else { slots.to_vec() };
    let none = || py.None().into_bound(py);
    let mut dtypes = dtypes.into_iter();
    let describe = |slot: &Slot| {
        if let Slot::Fixed { name, value } = slot {
            return Ok(("fixed", name.clone(), nodes::argument(py, value, &|_| Ok(none()))?));
        }
        let kind = match (slot, dtypes.next().flatten()) {
            (Slot::Number, _) => "number",
            (Slot::Complex, _) => "complex",
            (_, Some(DType::U16)) => "uint16",
            _ => "tensor",
        };
        Ok((kind, String::new(), none()))
    };
    slots.iter().map(describe).collect()
}

#[pymethods]
impl Program {
    #[staticmethod]
    fn load(py: Python<'_>, path: PathBuf) -> PyResult<Program> {
        detached(py, || depute::load(path)).map(Program::from)
    }

    #[staticmethod]
    fn from_bytes(py: Python<'_>, bytes: &Bound<'_, PyAny>) -> PyResult<Program> {
        let lent = Lent::new(bytes)?;
        detached(py, || depute::from_storage(&Storage::new(Buffer::copy_of(lent.tensor().bytes)?))).map(Program::from)
    }

    #[staticmethod]
    fn parse(text: &str) -> PyResult<Program> {
        let program: depute::Program =
            text.parse().map_err(|error| exception(depute::Error::Format(format!("{error}"))))?;
        Ok(program.into())
    }

    fn lower(
        &self,
        py: Python<'_>,
        targets: Vec<Py<PyAny>>,
        backends: Vec<Bound<'_, PyAny>>,
        dry_run: bool,
        skip_uncompilable: bool,
    ) -> PyResult<Program> {
        let backends = backends_with(py, &backends)?;
        let mut mode = Mode::default();
        mode.dry_run = dry_run;
        mode.skip_uncompilable = skip_uncompilable;
        py.detach(|| {
            let partitioners = partitioners(&targets, &backends)?;
            let partitioners: Vec<_> = partitioners.iter().map(|boxed| &**boxed).collect();
            let lower = || Ok::<_, depute::Error>(to_backends(&self.program, &partitioners, mode)?);
            let (program, reports) = self.program.mapped_files().reading(lower).map_err(exception)?;
            Ok(Program { program, reports: [&self.reports[..], &reports].concat() })
        })
    }

    /// `pieces` has a number for each of [`calls`](Self::calls), by its id.
    fn split(&self, py: Python<'_>, pieces: HashMap<usize, usize>) -> PyResult<Program> {
        detached(py, || {
            depute::split_module(&self.program, |node| pieces.get(&node.id().index()).copied().unwrap_or(0))
        })
        .map(Program::from)
    }

    fn calls<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        nodes::calls(py, self.program.graph().nodes())
    }

    fn save_pt2(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        detached(py, || depute::save_pt2(&with_regions_as_pieces(&self.program, &self.reports)?, path))
    }

    fn text(&self) -> String {
        self.program.to_string()
    }

    /// As text, as JSON and as a page.
    fn explain(&self, title: &str) -> (String, String, String) {
        let explanation = Explanation::new(&self.program, &self.reports);
        (explanation.to_string(), serde_json::json!(explanation).to_string(), explanation.to_html(title))
    }

    fn warnings(&self) -> Vec<String> {
        self.reports.iter().flat_map(|report| report.warnings.clone()).collect()
    }

    fn require_full(&self) -> PyResult<()> {
        Explanation::new(&self.program, &self.reports).require_full().map_err(exception)
    }

    /// For a dry run's program: what each delegate that differs from the reference kernels gets wrong.
    fn mismatches(
        &self,
        py: Python<'_>,
        inputs: Vec<Bound<'_, PyAny>>,
        backends: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<Vec<String>> {
        let backends = backends_with(py, &backends)?;
        let lent = inputs.iter().map(Lent::new).collect::<PyResult<Vec<_>>>()?;
        let verdicts = detached(py, || {
            depute::verify::delegates(
                &self.program,
                &self.reports,
                &backends,
                &lent.iter().map(Lent::tensor).collect::<Vec<_>>(),
            )
        })?;
        Ok(verdicts
            .into_iter()
            .filter_map(|verdict| Some(format!("{} ({}): {}", verdict.delegate, verdict.backend, verdict.mismatch?)))
            .collect())
    }

    /// Whether quantization or lossy options explain how this lowering of `source` differs from PyTorch.
    fn is_within_noise(
        &self,
        source: PyRef<'_, Self>,
        inputs: Vec<Bound<'_, PyAny>>,
        actual: Vec<Bound<'_, PyAny>>,
        expected: Vec<Bound<'_, PyAny>>,
        backends: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<bool> {
        let py = source.py();
        let source = source.program.clone();
        let backends = backends_with(py, &backends)?;
        let copy = |array: &Bound<'_, PyAny>| depute::Tensor::copy_of(Lent::new(array)?.tensor()).map_err(exception);
        let actual = actual.iter().map(copy).collect::<PyResult<Vec<_>>>()?;
        let expected = expected.iter().map(copy).collect::<PyResult<Vec<_>>>()?;
        let lent = inputs.iter().map(Lent::new).collect::<PyResult<Vec<_>>>()?;
        detached(py, || {
            let inputs: Vec<_> = lent.iter().map(Lent::tensor).collect();
            depute::verify::is_within_noise(&source, &self.reports, &backends, &inputs, &actual, &expected)
        })
    }

    fn unknown_ops(&self) -> BTreeSet<&str> {
        let mut names = BTreeSet::new();
        let is_unknown = |op: &&depute::ir::Op| op.is_opaque() && !depute::runtime::is_random(op);
        self.program.graph().walk(&mut |node| names.extend(node.op().filter(is_unknown).map(|op| op.name())));
        names
    }

    fn is_random(&self) -> bool {
        let mut found = false;
        self.program.graph().walk(&mut |node| found |= node.op().is_some_and(depute::runtime::is_random));
        found
    }

    fn has_state(&self) -> bool {
        self.program.graph().nodes().any(|node| matches!(node.kind, NodeKind::State(_)))
    }

    /// The positions of the inputs that the model writes to.
    fn written_inputs(&self) -> Vec<usize> {
        let graph = self.program.graph();
        let position = |write: &depute::ir::WriteBack| graph.inputs().position(|input| input.id() == write.target);
        graph.write_backs().iter().filter_map(position).collect()
    }

    fn input_slots<'py>(&self, py: Python<'py>) -> PyResult<Vec<Described<'py>>> {
        slots(py, &self.program.interface().inputs, self.program.graph().inputs())
    }

    fn output_slots<'py>(&self, py: Python<'py>) -> PyResult<Vec<Described<'py>>> {
        let graph = self.program.graph();
        slots(py, &self.program.interface().outputs, graph.outputs().iter().map(|output| graph.node(*output)))
    }

    /// How the arguments and the results nest, and the names of the arguments.
    fn nesting(&self) -> (Option<&str>, Option<&str>, Vec<String>) {
        let interface = self.program.interface();
        (interface.input_tree.as_deref(), interface.output_tree.as_deref(), interface.argument_names.clone())
    }

    fn rank(&self) -> Option<u32> {
        self.program.interface().rank
    }
}
