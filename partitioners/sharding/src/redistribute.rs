//! From one placement of a value to another. The same steps are priced and emitted.

use depute_ir::{Dim, TensorType};

use crate::Placement::{Partial, Replicated, Sharded};
use crate::{Placement, Placements, Request};

/// A change along one mesh dim: an all-gather, an all-reduce, a reduce-scatter or, from replicated, a local slice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Redistribution {
    pub dim: usize,
    pub before: Placements,
    pub to: Placement,
}

impl Redistribution {
    pub fn after(self) -> Placements {
        let mut after = self.before;
        after.0[self.dim] = self.to;
        after
    }

    /// The collective's name, or `None` for a slice.
    pub fn collective(self) -> Option<&'static str> {
        match (self.before.0[self.dim], self.to) {
            (Sharded(_), _) => Some("all_gather_into_tensor"),
            (Partial, Replicated) => Some("all_reduce"),
            (Partial, _) => Some("reduce_scatter_tensor"),
            _ => None,
        }
    }

    /// A ring passes all but a rank's own part of the whole once, and twice for an all-reduce.
    pub fn seconds(self, tensor: &TensorType, request: &Request) -> f64 {
        let mesh = &request.mesh;
        let mut whole = self.before;
        whole.0[self.dim] = Replicated;
        let bytes =
            Dim::product(&mesh.local_shape(&tensor.shape, whole, 0)).typical() as f64 * tensor.dtype.size() as f64;
        let passed = bytes * (1.0 - 1.0 / mesh.dims()[self.dim] as f64);
        match self.collective() {
            None => request.profile.launch_us * 1e-6,
            Some("all_reduce") => request.links[self.dim].seconds(2.0 * passed),
            Some(_) => request.links[self.dim].seconds(passed),
        }
    }
}

/// `None` if there is no way, since nothing makes a value partial.
pub fn steps(from: Placements, to: Placements) -> Option<Vec<Redistribution>> {
    if (0..3).any(|dim| to.0[dim] == Partial && from.0[dim] != Partial) {
        return None;
    }
    let mut steps = Vec::new();
    let mut now = from;
    let mut change = |now: &mut Placements, dim, to| {
        steps.push(Redistribution { dim, before: *now, to });
        now.0[dim] = to;
    };
    // A later mesh dim cuts what an earlier one has left, so it is undone first and redone last.
    for dim in (0..3).rev() {
        let is_disturbed = (0..dim)
            .any(|earlier| from.0[earlier] != to.0[earlier] && [from.0[earlier], to.0[earlier]].contains(&from.0[dim]));
        if matches!(from.0[dim], Sharded(_)) && (from.0[dim] != to.0[dim] || is_disturbed) {
            change(&mut now, dim, Replicated);
        }
    }
    for dim in 0..3 {
        if now.0[dim] != to.0[dim] {
            change(&mut now, dim, to.0[dim]);
        }
    }
    Some(steps)
}

pub fn seconds(tensor: &TensorType, from: Placements, to: Placements, request: &Request) -> f64 {
    steps(from, to)
        .map_or(f64::INFINITY, |steps| steps.iter().fold(0.0, |sum, step| sum + step.seconds(tensor, request)))
}
