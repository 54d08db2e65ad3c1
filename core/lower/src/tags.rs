use depute_ir::NodeId;

use crate::{Declined, Reason};

/// A partitioner's choices for one graph. A refusal outweighs any claim, and takes the node's groups with it.
///
/// A [quantized op](depute_ir::quantization::QuantizedOp) is a group, which is claimed by claiming its float op. So is
/// a backend's own [layer](crate::Backend::patterns), by its convolution or matrix product if it has one.
#[derive(Clone, Debug, Default)]
pub struct Tags {
    pub(crate) singles: Vec<NodeId>,
    pub(crate) groups: Vec<Group>,
    pub(crate) refusals: Vec<(NodeId, Reason)>,
    /// The single claims that have become groups of one.
    pub(crate) kept_apart: Vec<NodeId>,
    pub(crate) passed_over: Vec<(NodeId, Reason)>,
}

#[derive(Clone, Debug)]
pub(crate) struct Group {
    pub nodes: Vec<NodeId>,
    pub alone: bool,
}

impl Tags {
    /// Asks for a node. Claimed nodes are fused into as few regions as can be done without a cycle.
    pub fn claim(&mut self, node: NodeId) {
        self.singles.push(node);
    }

    /// Asks for some nodes in one region, or else for none of them. Groups that share a node become one.
    pub fn claim_together(&mut self, nodes: impl IntoIterator<Item = NodeId>) {
        self.groups.push(Group { nodes: nodes.into_iter().collect(), alone: false });
    }

    /// Like [`claim_together`](Self::claim_together), in a region that is not fused with its neighbours.
    pub fn claim_alone(&mut self, nodes: impl IntoIterator<Item = NodeId>) {
        self.groups.push(Group { nodes: nodes.into_iter().collect(), alone: true });
    }

    /// Turns every claim so far into one that is [alone](Self::claim_alone).
    pub fn keep_apart(&mut self) {
        self.groups.iter_mut().for_each(|group| group.alone = true);
        self.kept_apart.extend(&self.singles);
        self.groups.extend(self.singles.drain(..).map(|node| Group { nodes: vec![node], alone: true }));
    }

    /// Refuses a node that the backend cannot run as it is.
    pub fn decline(&mut self, node: NodeId, why: Declined) {
        self.refusals.push((node, Reason::Declined(why.to_string())));
    }

    /// Keeps a node out because the user does not want it delegated.
    pub fn exclude(&mut self, node: NodeId, why: impl Into<String>) {
        self.refusals.push((node, Reason::NotSelected(why.into())));
    }

    /// Like [`exclude`](Self::exclude), but the node still goes along with a quantized op or a layer that it is in.
    #[doc(hidden)]
    pub fn pass_over(&mut self, node: NodeId, why: impl Into<String>) {
        self.passed_over.push((node, Reason::NotSelected(why.into())));
    }

    /// Every node that has been asked for, possibly more than once.
    pub fn claimed(&self) -> impl Iterator<Item = NodeId> {
        self.singles.iter().chain(self.groups.iter().flat_map(|group| &group.nodes)).copied()
    }
}
