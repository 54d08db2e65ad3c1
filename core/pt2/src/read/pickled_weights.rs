//! The pickled weights of one archive: each is read once, equal ones share their bytes, and their parts get names.

use hashbrown::hash_map::Entry;
use hashbrown::{HashMap, HashSet};

use super::subclasses::InnerWeight;
use crate::archive::Archive;
use crate::error::{damaged, unsupported};
use crate::pickle::{Fingerprint, SavedWeight};
use crate::{Error, Result};

pub(super) struct PickledWeights {
    by_path: HashMap<String, SavedWeight>,
    /// The first weight with each list of fingerprints.
    by_fingerprints: HashMap<Vec<Fingerprint>, SavedWeight>,
    /// The names of the archive's weights, and those that have been given to parts.
    taken_names: HashSet<String>,
    /// The weights that have been split into parts.
    split_names: HashSet<String>,
}

impl PickledWeights {
    pub fn new(weight_names: HashSet<String>) -> Self {
        PickledWeights {
            by_path: HashMap::new(),
            by_fingerprints: HashMap::new(),
            taken_names: weight_names,
            split_names: HashSet::new(),
        }
    }

    /// The inner tensors of the weight `name`, whose entry is at `path`.
    pub fn split(&mut self, archive: &mut Archive<'_>, name: &str, path: &str) -> Result<Vec<InnerWeight>> {
        if !self.split_names.insert(name.to_owned()) {
            return Err(damaged!("the weight `{name}` is listed twice"));
        }
        let weight = self.read(archive, path).map_err(|error| match error {
            Error::Damaged(cause) => damaged!("the weight `{name}`: {cause}"),
            Error::Unsupported(cause) => unsupported!("the weight `{name}`: {cause}"),
            other => other,
        })?;
        let named = weight.parts.into_iter().map(|part| InnerWeight {
            attribute: part.attribute,
            name: self.name_part(name, part.attribute),
            tensor: part.tensor,
        });
        Ok(named.collect())
    }

    fn read(&mut self, archive: &mut Archive<'_>, path: &str) -> Result<SavedWeight> {
        if let Some(known) = self.by_path.get(path) {
            return Ok(known.clone());
        }
        let own = SavedWeight::read(&archive.nested_file(path)?)?;
        // PyTorch pickles each name of a tied weight apart, so only their equal bytes show the tie.
        let weight = match self.by_fingerprints.entry(own.fingerprints()) {
            Entry::Occupied(first) if own.has_the_bytes_of(first.get()) => first.get().clone(),
            Entry::Occupied(_) => own,
            Entry::Vacant(vacant) => vacant.insert(own).clone(),
        };
        self.by_path.insert(path.to_owned(), weight.clone());
        Ok(weight)
    }

    /// Such as `head.weight_scale`. A dot in place of the underscore would make a module of the weight.
    fn name_part(&mut self, weight: &str, attribute: &str) -> String {
        let mut name = format!("{weight}_{attribute}");
        while !self.taken_names.insert(name.clone()) {
            name.push('_');
        }
        name
    }
}
