use std::sync::Arc;
use std::time::{Duration, Instant};

use depute_ir::{DelegatedOp, NodeView, Origin};

/// The timings of a session that is being profiled.
pub struct Profile {
    began: Instant,
    pub(crate) events: Vec<Event>,
}

/// Something that took time.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Event {
    /// The op's name, or for a delegate its own.
    pub name: String,
    /// The backend, if this is a whole delegate.
    pub backend: Option<String>,
    /// Whether this is a part of the delegate whose event comes next.
    pub is_inner: bool,
    /// Where in the model the work came from.
    pub origin: Option<Arc<Origin>>,
    /// Counted from the start of the profile.
    pub start: Duration,
    /// How long it took.
    pub duration: Duration,
}

impl Profile {
    pub(crate) fn new() -> Profile {
        Profile { began: Instant::now(), events: Vec::new() }
    }

    /// Records that a delegate has worked on `node` from `start` until now.
    pub fn record(&mut self, node: NodeView<'_>, start: Instant) {
        self.push(node, start, true);
    }

    /// Records a time that a device has measured for one of the [delegate's ops](depute_ir::Delegate::ops). It then
    /// counts for that op's module and source line.
    pub fn record_op(&mut self, op: &DelegatedOp, start: Instant, duration: Duration) {
        let start = start.saturating_duration_since(self.began);
        let origin = op.origin.clone();
        self.events.push(Event { name: op.target.to_string(), backend: None, is_inner: true, origin, start, duration });
    }

    pub(crate) fn record_step(&mut self, node: NodeView<'_>, start: Instant) {
        self.push(node, start, false);
    }

    pub(crate) fn record_copy(&mut self, node: NodeView<'_>, start: Instant) {
        self.push(node, start, false);
        self.events.last_mut().into_iter().for_each(|event| event.name = "copy".into());
    }

    fn push(&mut self, node: NodeView<'_>, start: Instant, is_inner: bool) {
        let duration = start.elapsed();
        let delegate = node.node().as_delegate();
        let name =
            node.op().map(|op| op.name()).or(delegate.map(|delegate| &*delegate.name)).unwrap_or_default().to_owned();
        let backend = delegate.map(|delegate| delegate.backend.clone());
        let start = start.saturating_duration_since(self.began);
        self.events.push(Event { name, backend, is_inner, origin: node.origin.clone(), start, duration });
    }
}
