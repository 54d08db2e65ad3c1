use std::fmt;
use std::sync::Arc;

use depute_ir::{NodeView, Origin};

/// What one call of [`to_backend`](crate::to_backend) decided.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The backend's name.
    pub backend: String,
    /// The names of the delegates that were made.
    pub delegates: Vec<String>,
    /// Every call that was offered and stayed where it was.
    pub left: Vec<LeftNode>,
    /// The partitioner's [warnings](crate::Partitioner::warnings).
    pub warnings: Vec<String>,
}

/// A call that the backend did not get.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LeftNode {
    /// The node's name in its graph.
    pub name: Arc<str>,
    /// Its op.
    pub op: depute_ir::Op,
    /// Where it came from.
    pub origin: Option<Arc<Origin>>,
    /// Why it was left.
    pub reason: Reason,
}

impl LeftNode {
    pub(crate) fn new(node: NodeView<'_>, reason: Reason) -> Option<LeftNode> {
        Some(LeftNode { name: node.name.clone(), op: node.op()?.clone(), origin: node.origin.clone(), reason })
    }
}

/// Why a backend did not get a node.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// The partitioner did not ask for it, or excluded it in these words.
    NotSelected(String),
    /// The backend or the partitioner cannot run it, in their own words.
    Declined(String),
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
    /// The partitioner's review turned its region down, in these words.
    Vetoed(String),
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Reason::NotSelected(why) if why.is_empty() => f.write_str("not selected"),
            Reason::NotSelected(why) => write!(f, "not selected: {why}"),
            Reason::Declined(why) => write!(f, "declined: {why}"),
            Reason::SizeDependsOnData => f.write_str("the size of its result depends on data"),
            Reason::GroupBroken { by, reason } => write!(f, "claimed together with `{by}` ({reason})"),
            Reason::Cycle(path) => write!(f, "would close a cycle: {}", path.join(" -> ")),
            Reason::Vetoed(why) => write!(f, "region vetoed: {why}"),
        }
    }
}
