//! One partitioner's turn, together with its backend's own partitioner.

use depute_ir::{Program, guarded};
use hashbrown::HashMap;

use crate::{Backend, Declined, Error, Partitioner, PluginError, RegionView, Result, Settings};

pub(crate) struct Turn<'a> {
    pub partitioner: &'a dyn Partitioner,
    pub own_partitioner: Option<Box<dyn Partitioner + 'a>>,
    /// Those of both.
    pub settings: Settings,
    /// The paths of the nodes that an earlier attempt could not compile, with the backend's words.
    pub uncompilable: HashMap<String, String>,
}

impl<'a> Turn<'a> {
    pub fn new(partitioner: &'a dyn Partitioner) -> Result<Turn<'a>> {
        let ask = || {
            let asked = partitioner.settings();
            let own_partitioner = partitioner.backend().own_partitioner(&asked.options);
            let settings = asked.within(own_partitioner.as_ref().map(|own| own.settings()).unwrap_or_default());
            Ok(Turn { partitioner, own_partitioner, settings, uncompilable: HashMap::new() })
        };
        guarded(ask).map_err(|cause| failure(partitioner.backend(), cause))
    }

    pub fn backend(&self) -> &'a dyn Backend {
        self.partitioner.backend()
    }

    /// Runs a plugin's code, so that its error or its panic names the backend.
    pub fn ask<T>(&self, question: impl FnOnce() -> Result<T, PluginError>) -> Result<T> {
        guarded(question).map_err(|cause| failure(self.backend(), cause))
    }

    pub fn review(&self, region: RegionView<'_>) -> Result<Result<(), Declined>> {
        self.ask(|| Ok(self.partitioners().try_for_each(|partitioner| partitioner.review(region))))
    }

    pub fn warnings(&self, program: &Program) -> Result<Vec<String>> {
        self.lines(|partitioner| partitioner.warnings(program))
    }

    pub fn notes(&self, program: &Program) -> Result<Vec<String>> {
        self.lines(|partitioner| partitioner.notes(program))
    }

    fn partitioners(&self) -> impl Iterator<Item = &dyn Partitioner> {
        let own = self.own_partitioner.iter().map(|own| &**own as &dyn Partitioner);
        own.chain([self.partitioner as &dyn Partitioner])
    }

    /// The user may have passed the backend's own partitioner, which then says everything twice.
    fn lines(&self, lines_of: impl Fn(&dyn Partitioner) -> Vec<String>) -> Result<Vec<String>> {
        let mut each: Vec<Vec<String>> = self.ask(|| Ok(self.partitioners().map(lines_of).collect()))?;
        each.dedup();
        Ok(each.concat())
    }
}

fn failure(backend: &dyn Backend, cause: PluginError) -> Error {
    Error::Partitioner { backend: backend.name().to_owned(), cause }
}
