use std::sync::Arc;

use depute_lower::{Backend, GraphView, Partitioner, PluginError, Tags};

/// Claims every node that its backend supports.
#[derive(Clone)]
pub struct CapabilityPartitioner {
    backend: Arc<dyn Backend>,
}

impl CapabilityPartitioner {
    /// A partitioner for `backend`.
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        CapabilityPartitioner { backend }
    }
}

impl Partitioner for CapabilityPartitioner {
    fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    fn partition(&self, graph: GraphView<'_>, tags: &mut Tags) -> Result<(), PluginError> {
        graph.candidates().for_each(|node| tags.claim(node.id()));
        Ok(())
    }
}
