//! Sharding, in the manner of Meta's autoparallel: every value gets a placement on a mesh, so that predicted compute
//! plus redistribution is least within a budget for weights.
//!
//! ```text
//! strategies for each call -> a cost problem, with repeated layers tied -> solve -> a program for each rank
//! ```

mod emit;
mod layers;
mod mesh;
mod plan;
mod problem;
mod redistribute;
mod solve;
mod strategy;

use depute_ir::{Program, passes};
use depute_lower::{DeviceProfile, Link};

pub use mesh::{Mesh, Placement, Placements};
pub use plan::{Placed, Plan, Summary};

/// What to plan for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// The ranks.
    pub mesh: Mesh,
    /// The device of each.
    pub profile: DeviceProfile,
    /// The link along each dim of the mesh.
    pub links: Vec<Link>,
    /// The share of all weight bytes that one rank may hold.
    pub max_weight_share: f64,
    /// Placements that are given. A name is that of an input or a weight and may hold `*`, or is an output's number.
    pub pins: Vec<(String, Placements)>,
}

impl Request {
    /// With no budget and no pins, on the profile's own link between peers.
    pub fn new(mesh: Mesh, profile: DeviceProfile) -> Request {
        /// Roughly gloo between processes on one machine.
        const LOCAL: Link = Link { gbps: 2.0, latency_us: 100.0 };
        let links = vec![profile.peer_link.unwrap_or(LOCAL); mesh.dims().len()];
        Request { mesh, profile, links, max_weight_share: 1.0, pins: Vec::new() }
    }
}

/// Why a program could not be sharded.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request conflicts with itself or with the program.
    #[error("{0}")]
    Impossible(String),
    /// The program is not a valid one.
    #[error(transparent)]
    Program(#[from] depute_ir::Error),
}

type Result<T, E = Error> = std::result::Result<T, E>;

/// Plans `program`, which stays as it is. Inputs may arrive in any placement, and outputs are replicated unless they
/// are pinned or are gradients.
pub fn plan(program: &Program, request: &Request) -> Result<Plan> {
    if let Some(rank) = program.interface().rank {
        return Err(Error::Impossible(format!(
            "this is rank {rank} of a program that is sharded already; shard its source instead"
        )));
    }
    if let Some(delegate) = program.graph().delegates().first() {
        return Err(Error::Impossible(format!(
            "{} is compiled code, which cannot be sharded; shard before lowering",
            delegate.name
        )));
    }
    if request.links.len() != request.mesh.dims().len() {
        return Err(Error::Impossible(format!("the mesh {} needs a link for each of its dims", request.mesh)));
    }
    let graph = passes::decompose(program.graph(), |args| args.op().has_axis_map())?;
    let program = program.with_graph(layers::with_tied_weights_merged(&graph)?)?;
    let model = problem::Model::new(&program, request)?;
    let solution = solve::solve(&model.problem);
    Ok(Plan::new(program, request.clone(), model, solution))
}

#[cfg(test)]
mod tests;
