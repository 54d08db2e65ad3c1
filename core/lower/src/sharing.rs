//! Finds the weights that a region has in common with the rest of the program, so that each can be stored once.

use depute_ir::{Arg, Graph, NodeId, NodeView, Sharing, Tensor};
use hashbrown::{HashMap, HashSet};

use crate::view::Region;

/// Who reads one stretch of stored bytes.
#[derive(Default)]
struct WeightReaders {
    regions: HashSet<usize>,
    /// How each reads it. A node that is in no region reads the bytes as they are.
    ways: HashSet<Option<String>>,
}

/// Of each weight that the regions of one graph read.
pub(crate) struct SharedWeights {
    readers: HashMap<String, WeightReaders>,
    /// The storages that earlier delegates keep.
    kept: HashSet<String>,
}

fn way_of_reading(reader: NodeView<'_>, weight: NodeId, tensor: &Tensor) -> Option<String> {
    let call = reader.node().as_call()?;
    let position = call.args.iter().position(|arg| matches!(arg, Arg::Value(id) if *id == weight));
    Some(format!("{} {position:?} {:?}", call.op.name(), tensor.layout()))
}

impl SharedWeights {
    pub fn of(graph: &Graph, regions: &[Region]) -> SharedWeights {
        let mut region_of = vec![None; graph.node_count()];
        for (number, region) in regions.iter().enumerate() {
            region.nodes.iter().for_each(|id| region_of[id.index()] = Some(number));
        }
        let mut readers: HashMap<String, WeightReaders> = HashMap::new();
        for reader in graph.nodes() {
            let region = region_of[reader.id().index()];
            for input in reader.inputs() {
                let Some(tensor) = input.as_constant() else { continue };
                let known = readers.entry(tensor.stretch()).or_default();
                known.regions.extend(region);
                known.ways.insert(region.and_then(|_| way_of_reading(reader, input.id(), tensor)));
            }
        }
        let delegates = graph.delegates();
        let kept = delegates.iter().flat_map(|delegate| &delegate.compiled.constants);
        SharedWeights { readers, kept: kept.map(|storage| storage.key()).collect() }
    }

    pub fn sharing_of(&self, tensor: &Tensor) -> Sharing {
        let Some(WeightReaders { regions, ways }) = self.readers.get(&tensor.stretch()) else { return Sharing::None };
        if ways.contains(&None) || self.kept.contains(&tensor.storage().key()) {
            Sharing::Mixed
        } else if regions.len() == 1 {
            Sharing::None
        } else if ways.len() == 1 {
            Sharing::Alike
        } else {
            Sharing::Mixed
        }
    }
}
