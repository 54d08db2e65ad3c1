//! What a plugin implements.

use std::fmt;

use depute_ir::quantization::QuantizedOp;
use depute_ir::{Compiled, Graph, NodeView, Options, Program};

use crate::{DeviceProfile, GraphView, RegionView, Tags, Work};

/// Any error of a plugin's own.
pub type PluginError = Box<dyn std::error::Error + Send + Sync>;

/// A plugin's refusal of a node or a region, in its own words.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Declined(String);

impl Declined {
    /// A refusal such as `Declined::because("only f32 is supported")`.
    pub fn because(reason: impl Into<String>) -> Declined {
        Declined(reason.into())
    }
}

impl fmt::Display for Declined {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The ahead-of-time half of a backend. It needs no device.
pub trait Backend: Send + Sync {
    /// The name under which the runtime finds the other half.
    fn name(&self) -> &str;

    /// Whether this call can be compiled. It should read metadata, never weights.
    fn supports(&self, node: NodeView<'_>) -> Result<(), Declined>;

    /// Whether a quantized op can be compiled as a whole. With `None`, [`supports`](Self::supports) is asked about each
    /// of its nodes, and must accept them all.
    fn supports_quantized(&self, _graph: &Graph, _op: &QuantizedOp) -> Option<Result<(), Declined>> {
        None
    }

    /// Compiles a region. Its weights are constants of `region`; its inputs and outputs must keep their order.
    ///
    /// `options` are the partitioner's [compile options](Settings::options).
    fn compile(&self, region: &Program, options: &Options) -> Result<Compiled, PluginError>;

    /// How fast its usual device is. Without one, placement by cost needs a profile from the user.
    fn profile(&self) -> Option<DeviceProfile> {
        None
    }

    /// What a call comes to once it is compiled, for a backend whose algorithm differs from the op's definition.
    fn work(&self, node: NodeView<'_>) -> Work {
        Work::of(node)
    }

    /// For `options` that trade accuracy for speed or size: the least signal-to-noise ratio, in dB, that it promises
    /// for each layer on its own. `verify` then holds it to that. `None` promises the accuracy of the dtype.
    fn least_snr_db(&self, _options: &Options) -> Option<f64> {
        None
    }
}

/// How a partitioner's claims become delegates. The default fuses as much as it can.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Settings {
    /// Regions with fewer calls stay undelegated.
    pub min_nodes: usize,
    /// Only this many regions are delegated: in each graph those with the most arithmetic, outer graphs first.
    pub max_regions: Option<usize>,
    /// Regions are split so that none holds more bytes of weights.
    pub max_weight_bytes: Option<u64>,
    /// Nodes share a region only if data flows between them or they were claimed together.
    pub connected: bool,
    /// Passed to the backend, and kept with each delegate in the artifact.
    pub options: Options,
}

/// Chooses the nodes that go to a backend.
pub trait Partitioner {
    /// Where the nodes go. A claimed node that it does not [support](Backend::supports) is left, with its reason.
    fn backend(&self) -> &dyn Backend;

    /// Tags nodes. It is called for each graph, control-flow bodies included, and may be called again for one.
    fn partition(&self, graph: GraphView<'_>, tags: &mut Tags) -> Result<(), PluginError>;

    /// Limits on its regions, and options for its backend.
    fn settings(&self) -> Settings {
        Settings::default()
    }

    /// A last look at each region that the claims have formed. One that is declined stays as it was.
    fn review(&self, _region: RegionView<'_>) -> Result<(), Declined> {
        Ok(())
    }

    /// What the user should know about this partitioner and this program, such as a selector that matches nothing.
    fn warnings(&self, _program: &Program) -> Vec<String> {
        Vec::new()
    }

    /// Lines for an explanation that concern the whole program, such as the sums behind a choice. Only a dry run asks.
    fn notes(&self, _program: &Program) -> Vec<String> {
        Vec::new()
    }
}

impl<P: Partitioner + ?Sized> Partitioner for Box<P> {
    fn backend(&self) -> &dyn Backend {
        (**self).backend()
    }

    fn partition(&self, graph: GraphView<'_>, tags: &mut Tags) -> Result<(), PluginError> {
        (**self).partition(graph, tags)
    }

    fn settings(&self) -> Settings {
        (**self).settings()
    }

    fn review(&self, region: RegionView<'_>) -> Result<(), Declined> {
        (**self).review(region)
    }

    fn warnings(&self, program: &Program) -> Vec<String> {
        (**self).warnings(program)
    }

    fn notes(&self, program: &Program) -> Vec<String> {
        (**self).notes(program)
    }
}
