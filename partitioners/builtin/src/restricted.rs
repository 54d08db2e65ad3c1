use std::collections::BTreeSet;

use depute_ir::{NodeView, Origin, Program};
use depute_lower::{Backend, Declined, GraphView, Partitioner, PluginError, RegionView, Settings, Tags};

use crate::selector::{ModulePath, OpName, Origins, unmatched};

/// Another partitioner, narrowed. Every restriction must hold, and one with several values holds if any matches.
///
/// An op without its overload means every overload. A module path covers its children and may hold `*`.
#[derive(Clone)]
pub struct Restricted<P> {
    inner: P,
    ops: Vec<OpName>,
    except_ops: Vec<OpName>,
    modules: Vec<ModulePath>,
    except_modules: Vec<ModulePath>,
    settings: Settings,
    one_region_per_match: bool,
}

enum Exclusion {
    /// The user has asked to leave the node.
    Named(String),
    /// The user has asked for others. It may still be part of a quantized op or a layer that is among them.
    NotChosen(&'static str),
}

impl<P: Partitioner> Restricted<P> {
    /// `inner`, with no restriction yet.
    pub fn new(inner: P) -> Self {
        Restricted {
            settings: inner.settings(),
            inner,
            ops: Default::default(),
            except_ops: Default::default(),
            modules: Default::default(),
            except_modules: Default::default(),
            one_region_per_match: false,
        }
    }

    /// Takes only this op and those named by other calls of this method.
    pub fn op(mut self, name: &str) -> Self {
        self.ops.push(OpName::new(name));
        self
    }

    /// Leaves this op.
    pub fn except_op(mut self, name: &str) -> Self {
        self.except_ops.push(OpName::new(name));
        self
    }

    /// Takes only what runs in this module and in those named by other calls of this method.
    pub fn module(mut self, path: &str) -> Self {
        self.modules.push(ModulePath::new(path));
        self
    }

    /// Leaves what runs in this module.
    pub fn except_module(mut self, path: &str) -> Self {
        self.except_modules.push(ModulePath::new(path));
        self
    }

    /// Leaves regions of fewer calls than this.
    pub fn min_nodes(mut self, least: usize) -> Self {
        self.settings.min_nodes = least;
        self
    }

    /// Delegates only this many regions, those with the most arithmetic.
    pub fn max_regions(mut self, most: usize) -> Self {
        self.settings.max_regions = Some(most);
        self
    }

    /// Splits regions so that none holds more bytes of weights than this.
    pub fn max_weight_bytes(mut self, most: u64) -> Self {
        self.settings.max_weight_bytes = Some(most);
        self
    }

    /// Puts nodes in one region only if data flows between them.
    pub fn connected(mut self) -> Self {
        self.settings.connected = true;
        self
    }

    /// Gives each matched call, pattern or single node a region of its own.
    pub fn one_region_per_match(self) -> Self {
        Restricted { one_region_per_match: true, ..self }
    }

    /// Passes an option to the backend's compiler. It is kept in the artifact.
    pub fn option(mut self, name: &str, value: &str) -> Self {
        self.settings.options.insert(name.to_owned(), value.to_owned());
        self
    }

    /// Why a node is kept out. In a control-flow body, it is also in the modules of the `enclosing` ops.
    fn exclusion(&self, node: NodeView<'_>, enclosing: &[NodeView<'_>]) -> Option<Exclusion> {
        let op = node.op()?.name();
        let origins = || enclosing.iter().chain([&node]).filter_map(|node| node.origin.as_deref());
        let is_inside = |path: &ModulePath| origins().any(|origin| path.covers(origin));
        if let Some(name) = self.except_ops.iter().find(|name| name.matches(op)) {
            Some(Exclusion::Named(format!("except_op={}", name.typed)))
        } else if let Some(path) = self.except_modules.iter().find(|path| is_inside(path)) {
            Some(Exclusion::Named(format!("except_module={}", path.typed)))
        } else if !self.ops.is_empty() && !self.ops.iter().any(|name| name.matches(op)) {
            Some(Exclusion::NotChosen("not among the chosen ops"))
        } else if !self.modules.is_empty() && !self.modules.iter().any(is_inside) {
            Some(Exclusion::NotChosen("not in the chosen modules"))
        } else {
            // Taking a control-flow op takes all that is in it.
            let within = [enclosing, &node.bodies().take(1).map(|_| node).collect::<Vec<_>>()].concat();
            node.bodies().flat_map(|body| body.nodes()).find_map(|inner| self.exclusion(inner, &within))
        }
    }
}

impl<P: Partitioner> Partitioner for Restricted<P> {
    fn backend(&self) -> &dyn Backend {
        self.inner.backend()
    }

    fn partition(&self, graph: GraphView<'_>, tags: &mut Tags) -> Result<(), PluginError> {
        self.inner.partition(graph, tags)?;
        if self.one_region_per_match {
            tags.keep_apart();
        }
        for node in graph.candidates() {
            match self.exclusion(node, graph.enclosing()) {
                Some(Exclusion::Named(why)) => tags.exclude(node.id(), why),
                Some(Exclusion::NotChosen(why)) => tags.pass_over(node.id(), why),
                None => {}
            }
        }
        Ok(())
    }

    fn review(&self, region: RegionView<'_>) -> Result<(), Declined> {
        self.inner.review(region)
    }

    fn settings(&self) -> Settings {
        self.settings.clone()
    }

    fn notes(&self, program: &Program) -> Vec<String> {
        self.inner.notes(program)
    }

    fn warnings(&self, program: &Program) -> Vec<String> {
        let origins = Origins::of(program);
        let mut warnings = self.inner.warnings(program);
        for (key, names) in
            [("op", &self.ops), ("except_op", &self.except_ops)].into_iter().filter(|(_, names)| !names.is_empty())
        {
            let known: BTreeSet<&str> =
                origins.offered.iter().map(|(op, _)| op.rsplit_once('.').map_or(*op, |(family, _)| family)).collect();
            warnings.extend(
                names.iter().filter_map(|name| unmatched(key, &name.typed, &origins, &known, |op, _| name.matches(op))),
            );
        }
        for (key, paths) in [("module", &self.modules), ("except_module", &self.except_modules)]
            .into_iter()
            .filter(|(_, paths)| !paths.is_empty())
        {
            let frames =
                origins.offered.iter().filter_map(|(_, origin)| *origin).flat_map(|origin| origin.module_stack.iter());
            let known: BTreeSet<&str> = frames.map(|frame| &*frame.path).collect();
            let covers = |path: &ModulePath, origin: Option<&Origin>| origin.is_some_and(|origin| path.covers(origin));
            warnings.extend(
                paths
                    .iter()
                    .filter_map(|path| unmatched(key, &path.typed, &origins, &known, |_, origin| covers(path, origin))),
            );
        }
        warnings
    }
}
