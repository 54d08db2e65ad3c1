//! Finds the weights that have equal bytes, and keeps one of each.

use std::io::{self, Write};

use depute_ir::{MappedFiles, NodeKind, Program, Result, Storage, passes};
use hashbrown::HashMap;
use xxhash_rust::xxh3::Xxh3;

/// So many first bytes tell most weights of one size apart, and the rest need not be read or packed.
const PREFIX_BYTES: usize = 256;

/// The size of some bytes, and their hash.
type Fingerprint = (usize, u128);

/// `files` are those of all the methods.
pub(super) fn share(methods: &[(String, Program)], files: &MappedFiles) -> Result<Vec<(String, Program)>> {
    let fingerprints = fingerprints_of_equals(methods);
    if fingerprints.is_empty() && methods.len() == 1 {
        return Ok(methods.to_vec());
    }
    let mut kept: HashMap<(Content, usize), Storage> = HashMap::new();
    let mut shared = Vec::new();
    for (name, program) in methods {
        // Equal parameters of one method stay apart, or an archive that is written from it would tie them.
        let mut equal_constants: HashMap<Content, HashMap<String, usize>> = HashMap::new();
        let graph = passes::map_storages(program.graph(), &mut |holder, storage| {
            let key = storage.key();
            let content = fingerprints.get(&key).map_or(Content::Unique(key.clone()), |print| Content::Equal(*print));
            let mut copy = 0;
            if matches!(holder, NodeKind::Constant(_)) {
                let copies = equal_constants.entry(content.clone()).or_default();
                let next = copies.len();
                copy = *copies.entry(key).or_insert(next);
            }
            kept.entry((content, copy)).or_insert_with(|| storage.clone()).clone()
        })?;
        shared.push((name.clone(), program.with_graph_from(graph, files)?));
    }
    Ok(shared)
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Content {
    Equal(Fingerprint),
    /// By its key. Two storages with one key would each make their bytes.
    Unique(String),
}

/// By key, for each storage that has the same bytes as another.
fn fingerprints_of_equals(methods: &[(String, Program)]) -> HashMap<String, Fingerprint> {
    let mut storages = HashMap::new();
    for (_, program) in methods {
        passes::for_each_storage(program.graph(), |_, storage| {
            storages.entry(storage.key()).or_insert_with(|| storage.clone());
        });
    }
    let mut fingerprints: HashMap<String, Fingerprint> = HashMap::new();
    for hashed_bytes in [0, PREFIX_BYTES, usize::MAX] {
        let print = |(key, storage): (&String, &Storage)| Some((key.clone(), fingerprint(storage, hashed_bytes)?));
        fingerprints = storages.iter().filter_map(print).collect();
        let mut counts: HashMap<Fingerprint, usize> = HashMap::new();
        fingerprints.values().for_each(|print| *counts.entry(*print).or_default() += 1);
        fingerprints.retain(|_, print| counts[print] > 1);
        storages.retain(|key, _| fingerprints.contains_key(key));
    }
    fingerprints
}

/// `None` for a storage that is empty or cannot be made. Whoever needs its bytes will say why.
fn fingerprint(storage: &Storage, most_bytes: usize) -> Option<Fingerprint> {
    let mut sink = Hashing { hash: Xxh3::new(), wanted: storage.size().min(most_bytes) };
    if sink.wanted > 0 {
        // The sink fails on purpose once it has had enough.
        let _ = storage.write(&mut sink);
    }
    (storage.size() > 0 && sink.wanted == 0).then(|| (storage.size(), sink.hash.digest128()))
}

struct Hashing {
    hash: Xxh3,
    wanted: usize,
}

impl Write for Hashing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let taken = bytes.len().min(self.wanted);
        self.hash.update(&bytes[..taken]);
        self.wanted -= taken;
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
