//! What a plugin implements.

use std::any::Any;
use std::fmt;

use depute_ir::quantization::QuantizedOp;
use depute_ir::{Compiled, Graph, NodeId, NodeView, Options, Program};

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

/// Finds small graphs. `depute::partitioners::Pattern` is one.
pub trait Matcher: Any + Send + Sync {
    /// The calls of each match whose result is `node`, the preferred one first.
    fn matches_at(&self, node: NodeView<'_>) -> Vec<Vec<NodeId>>;
}

/// How far a right backend's result of one op or layer may be from the reference's, beyond what its dtype allows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Tolerance {
    /// For floats, as a share of the element's size plus its tensor's scale.
    pub relative: f64,
    /// For quantized integers.
    pub steps: u32,
}

impl Tolerance {
    /// For a device that computes in less precision than its tensors have: about 1e-2 for f16.
    pub fn with_relative(self, relative: f64) -> Tolerance {
        Tolerance { relative, ..self }
    }

    /// For a device that requantizes roughly, as with a short fixed-point multiplier.
    pub fn with_steps(self, steps: u32) -> Tolerance {
        Tolerance { steps, ..self }
    }
}

/// The ahead-of-time half of a backend. It needs no device.
pub trait Backend: Send + Sync {
    /// The name under which the runtime finds the other half.
    fn name(&self) -> &str;

    /// Whether this call can be compiled. It should read metadata, never weights.
    ///
    /// It is not asked about the calls of a match of its [`patterns`](Self::patterns).
    fn supports(&self, node: NodeView<'_>) -> Result<(), Declined>;

    /// Whether a quantized op can be compiled as a whole. With `None`, [`supports`](Self::supports) is asked about each
    /// of its nodes, and must accept them all.
    fn supports_quantized(&self, _graph: &Graph, _op: &QuantizedOp) -> Option<Result<(), Declined>> {
        None
    }

    /// The layers that it compiles as a whole, such as a convolution with its batch norm and activation.
    ///
    /// Each match is one group under every partitioner, selector and limit. Of matches that overlap, the one that ends
    /// latest wins, and then the longest. A match counts only if nothing outside it reads a value from its middle.
    fn patterns(&self) -> Vec<Box<dyn Matcher>> {
        Vec::new()
    }

    /// Whether a match of its [`patterns`](Self::patterns) can be compiled. If not, shorter matches are tried.
    fn supports_match(&self, _graph: &Graph, _calls: &[NodeId]) -> Result<(), Declined> {
        Ok(())
    }

    /// Its own way of choosing nodes, which then holds whichever partitioner asks for them: the backend gets only what
    /// this one claims, its groups stay whole, and its settings and its review apply.
    fn own_partitioner(&self, _options: &Options) -> Option<Box<dyn Partitioner + '_>> {
        None
    }

    /// Rewrites each graph before it is partitioned. The result must compute the same, and keep earlier delegates.
    /// It is dropped if the backend then gets nothing of that graph.
    fn run_passes(&self, _graph: &Graph, _options: &Options) -> Result<Option<Graph>, PluginError> {
        Ok(None)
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

    /// What `verify` and the conformance kit allow each of its ops and layers, element by element.
    fn tolerance(&self, _options: &Options) -> Tolerance {
        Tolerance::default()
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

impl Settings {
    /// The stricter of each limit. These options go before `other`'s.
    pub(crate) fn within(mut self, mut other: Settings) -> Settings {
        other.options.append(&mut self.options);
        Settings {
            min_nodes: self.min_nodes.max(other.min_nodes),
            max_regions: self.max_regions.into_iter().chain(other.max_regions).min(),
            max_weight_bytes: self.max_weight_bytes.into_iter().chain(other.max_weight_bytes).min(),
            connected: self.connected || other.connected,
            options: other.options,
        }
    }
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
