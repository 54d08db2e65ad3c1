use std::fmt;
use std::sync::Arc;

use depute_ir::{Options, Origin, Program};

use crate::Groups;

/// What one call of [`to_backend`](crate::to_backend()) decided.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The backend's name.
    pub backend: String,
    /// The compile options that it was given.
    pub options: Options,
    /// The regions that became delegates.
    pub regions: Vec<RegionReport>,
    /// The paths of the declined ops that were taken apart, so that their parts could be delegated.
    pub expanded: Vec<String>,
    /// Those of them that did nothing, such as dropouts, and are gone.
    pub identities: Vec<String>,
    /// After a [dry run](crate::Mode::dry_run), the ops that were left, those whose support would gain most first.
    pub blockers: Vec<Blocker>,
    /// Every call that was offered and stayed where it was.
    pub left: Vec<LeftNode>,
    /// In a quantized model, the ops that cannot be computed from integers, whoever gets them.
    pub in_float: Vec<FloatNode>,
    /// The partitioner's [warnings](crate::Partitioner::warnings).
    pub warnings: Vec<String>,
    /// After a dry run, the partitioner's [notes](crate::Partitioner::notes).
    pub notes: Vec<String>,
    /// The program as it came, if the backend's passes have changed it.
    #[doc(hidden)]
    pub before_passes: Option<Program>,
}

/// A region that became a delegate. Its amounts are for [typical](depute_ir::Dim::typical) sizes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RegionReport {
    /// The delegate's name.
    pub name: String,
    /// The [paths](crate::GraphView::path_of) of its calls.
    pub nodes: Vec<String>,
    /// Its arithmetic.
    pub flops: u64,
    /// The bytes of its inputs and outputs.
    pub boundary_bytes: u64,
    /// The bytes of its weights.
    pub weight_bytes: u64,
    /// What the backend was given.
    pub program: Program,
    /// Which of its calls were claimed together.
    #[doc(hidden)]
    pub groups: Groups,
}

/// What delegating one more op would gain. A gain can be negative.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Blocker {
    /// The op's name without its overload.
    pub op: String,
    /// How many of its calls were left.
    pub nodes: usize,
    /// How many fewer delegates there would be.
    pub regions_saved: i64,
    /// How many fewer bytes would cross their boundaries.
    pub bytes_saved: i64,
}

/// A call that the backend did not get.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LeftNode {
    /// The node's [path](crate::GraphView::path_of).
    pub name: String,
    /// Its op.
    pub op: depute_ir::Op,
    /// Where it came from.
    pub origin: Option<Arc<Origin>>,
    /// Why it was left.
    pub reason: Reason,
}

/// An op of a quantized model that stays in floats.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FloatNode {
    /// The node's [path](crate::GraphView::path_of).
    pub name: String,
    /// Why.
    pub reason: &'static str,
}

/// Why a backend did not get a node.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// The partitioner did not ask for it, or excluded it in these words.
    NotSelected(String),
    /// The backend or the partitioner cannot run it, in their own words.
    Declined(String),
    /// The backend claimed it but failed to compile it, in these words.
    Uncompilable(String),
    /// The size of its result depends on data, and the runtime must know the sizes of a delegate's results beforehand.
    SizeDependsOnData,
    /// It was claimed together with another node, which was left.
    GroupBroken {
        /// That node's name.
        by: Arc<str>,
        /// Why that node was left.
        reason: Arc<Reason>,
    },
    /// Fusing its group would close a cycle: these nodes lead out of the group and back in.
    Cycle(Arc<[Arc<str>]>),
    /// Its region has fewer calls than [`Settings::min_nodes`](crate::Settings::min_nodes).
    TooSmall {
        /// The calls in its region.
        nodes: usize,
        /// The least that was asked for.
        least: usize,
    },
    /// The partitioner's review or one of its limits turned its region down, in these words.
    Vetoed(String),
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Reason::NotSelected(why) if why.is_empty() => f.write_str("not selected"),
            Reason::NotSelected(why) => write!(f, "not selected: {why}"),
            Reason::Declined(why) => write!(f, "declined: {why}"),
            Reason::Uncompilable(why) => write!(f, "failed to compile: {why}"),
            Reason::SizeDependsOnData => f.write_str("the size of its result depends on data"),
            Reason::GroupBroken { by, reason } => write!(f, "claimed together with `{by}` ({reason})"),
            Reason::Cycle(path) => write!(f, "would close a cycle: {}", path.join(" -> ")),
            Reason::TooSmall { nodes, least } => write!(f, "region too small: {nodes} of at least {least} nodes"),
            Reason::Vetoed(why) => write!(f, "region vetoed: {why}"),
        }
    }
}
