//! What a call does besides giving its value. Calls with such an effect keep their order under every pass.

use crate::{Node, NodeKind};

/// Sorted by how much a pass must respect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Effect {
    /// It draws from the random generator. A draw that nothing uses may be dropped.
    Random,
    /// It writes to an operand, although its name does not say so and the table does not know how.
    HiddenWrite,
    /// It talks to other ranks, which wait for it whether or not this rank uses its value.
    Collective,
}

const COLLECTIVE_NAMESPACES: [&str; 5] =
    ["_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "c10d", "_dtensor"];

/// An op of these families is random unless the table gives it a meaning, as it does for dropout in eval mode.
const RANDOM_FAMILIES: &str = "_sample_dirichlet _standard_gamma alpha_dropout bernoulli binomial cauchy \
    dropout exponential feature_alpha_dropout \
    feature_dropout geometric log_normal multinomial native_dropout normal normal_functional poisson rand rand_like \
    randint randint_like randn randn_like random randperm rrelu uniform";

const WRITING_FAMILIES: [&str; 3] =
    ["_batch_norm_with_update", "_fused_moving_avg_obs_fq_helper", "fused_moving_avg_obs_fake_quant"];

fn of_op_named(name: &str) -> Option<Effect> {
    let mut parts = name.split('.');
    let namespace = parts.next()?;
    let family = parts.next()?;
    if COLLECTIVE_NAMESPACES.contains(&namespace) {
        return Some(Effect::Collective);
    }
    if namespace != "aten" {
        return None;
    }
    if WRITING_FAMILIES.contains(&family) {
        return Some(Effect::HiddenWrite);
    }
    let is_random = RANDOM_FAMILIES.split_whitespace().any(|random| random == family);
    is_random.then_some(Effect::Random)
}

/// A delegate keeps only its ops' names, which do not tell a dropout that was in eval mode from one that was not.
fn of_delegated_op(name: &str) -> Option<Effect> {
    of_op_named(name).filter(|_| crate::Op::find(name).is_none())
}

impl Node {
    /// A delegate or a control-flow op has the strongest effect of what it holds.
    pub(crate) fn effect(&self) -> Option<Effect> {
        match &self.kind {
            NodeKind::Call(call) if call.op.is_opaque() => of_op_named(call.op.name()),
            NodeKind::Call(_) => self.bodies().flat_map(|body| &body.nodes).filter_map(Node::effect).max(),
            NodeKind::CallDelegate { delegate, .. } => {
                delegate.ops.iter().filter_map(|op| of_delegated_op(&op.target)).max()
            }
            _ => None,
        }
    }

    /// Whether this is a collective, a random op or an opaque write, or holds one. Such nodes must run in the graph's
    /// order.
    pub fn is_ordered(&self) -> bool {
        self.effect().is_some()
    }
}
