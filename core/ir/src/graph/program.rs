use std::sync::Arc;

use super::verify;
use crate::{Arg, Dim, Graph, MappedFiles, Result, Storage, Symbol, passes};

/// A verified graph with the conditions under which it may be called. Immutable, and cheap to clone.
#[derive(Clone, Debug)]
pub struct Program {
    graph: Arc<Graph>,
    interface: Arc<Interface>,
}

/// A condition on the inputs' sizes that the export relied on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Guard {
    /// Non-zero when it holds.
    pub condition: Dim,
    /// The condition as the user would write it, such as `x.size(0) % 8 == 0`.
    pub rule: String,
}

impl Guard {
    /// A condition, with the words in which a refusal states it.
    pub fn new(condition: Dim, rule: String) -> Guard {
        Guard { condition, rule }
    }
}

/// How the model was called in Python. Passes carry it along unchanged.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Interface {
    /// Checked on every call, after the symbols' ranges.
    pub guards: Vec<Guard>,
    /// The flattened arguments. Empty if they are just the graph's inputs.
    pub inputs: Vec<Slot>,
    /// The flattened results. Empty if they are just the graph's outputs.
    pub outputs: Vec<Slot>,
    /// How the arguments nest, in PyTorch's serialization of a tree.
    pub input_tree: Option<String>,
    /// How the results nest, in PyTorch's serialization of a tree.
    pub output_tree: Option<String>,
    /// The parameter names of the model's `forward`.
    pub argument_names: Vec<String>,
    /// In a joint forward and backward graph, the outputs that are gradients, each with its parameter's name.
    pub gradients: Vec<(usize, String)>,
    /// The rank that runs it, if it is one rank's part of a sharded program.
    pub rank: Option<u32>,
    /// The `extra_files` of PyTorch's archive, by name. An artifact does not hold them.
    pub extra_files: Vec<(String, Storage)>,
    /// It outlives the graph, whose weights a pass may fold, pack or cut into copies.
    mapped_files: MappedFiles,
}

/// One flattened argument or result of the model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Slot {
    /// The graph's next input or output.
    Tensor,
    /// The graph's next input or output, which in Python is a number.
    Number,
    /// A value that was fixed at export, such as `None`, and that the graph does not hold.
    Fixed {
        /// The placeholder's name, for an argument.
        name: String,
        /// The value.
        value: Arg,
    },
    /// The graph's next input or output, which in PyTorch is complex. Its last dim holds the real and imaginary parts.
    Complex,
}

impl Program {
    /// Verifies `graph` and makes it a program.
    pub fn new(graph: Graph) -> Result<Program> {
        Program::with_interface(graph, Interface::default())
    }

    /// Verifies `graph` and makes it a program that is called as `interface` says.
    pub fn with_interface(graph: Graph, interface: Interface) -> Result<Program> {
        Program::verified(graph, Arc::new(interface))
    }

    /// This program with another graph, which is verified.
    pub fn with_graph(&self, graph: Graph) -> Result<Program> {
        Program::verified(graph, self.interface.clone())
    }

    /// Like [`with_graph`](Self::with_graph), for a graph whose weights may have been made from `files` too.
    #[doc(hidden)]
    pub fn with_graph_from(&self, graph: Graph, files: &MappedFiles) -> Result<Program> {
        let mut interface = self.interface.clone();
        Arc::make_mut(&mut interface).mapped_files.extend(files);
        Program::verified(graph, interface)
    }

    fn verified(graph: Graph, mut interface: Arc<Interface>) -> Result<Program> {
        verify::verify(&graph, &interface)?;
        passes::for_each_storage(&graph, |_, storage| {
            if let Some(file) = storage.mapped_file()
                && !interface.mapped_files.contains(file)
            {
                Arc::make_mut(&mut interface).mapped_files.insert(file);
            }
        });
        Ok(Program { graph: Arc::new(graph), interface })
    }

    /// The top-level graph.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// How the model was called in Python.
    pub fn interface(&self) -> &Interface {
        &self.interface
    }

    /// The mapped files that its weights are in, or were made from.
    #[doc(hidden)]
    pub fn mapped_files(&self) -> &MappedFiles {
        &self.interface.mapped_files
    }

    /// Every symbol, those that depend on data included, in order of first use.
    pub fn symbols(&self) -> Vec<Symbol> {
        all_symbols(&self.graph)
    }

    /// The position of each of the graph's outputs among the model's flattened results.
    pub fn output_positions(&self) -> Vec<usize> {
        if self.interface.outputs.is_empty() {
            return (0..self.graph.outputs().len()).collect();
        }
        let slots = self.interface.outputs.iter().enumerate();
        slots.filter(|(_, slot)| !matches!(slot, Slot::Fixed { .. })).map(|(position, _)| position).collect()
    }
}

pub(crate) fn all_symbols(graph: &Graph) -> Vec<Symbol> {
    let mut symbols = graph.free_symbols().to_vec();
    graph.walk(&mut |node| symbols.extend_from_slice(node.defines()));
    let mut seen = hashbrown::HashSet::new();
    symbols.retain(|symbol| seen.insert(symbol.clone()));
    symbols
}
