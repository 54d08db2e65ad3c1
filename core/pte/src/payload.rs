//! What a backend compiles for one of ExecuTorch's delegates.

use std::io::{self, Write};

use depute_ir::{Compiled, Storage};
use xxhash_rust::xxh3::Xxh3;

use crate::Result;

const MARK: &str = "ExecuTorch payload";

/// A delegate as ExecuTorch's runtime loads it. A backend returns [`to_compiled`](Self::to_compiled) from `compile`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Payload {
    /// The name that the backend is registered under in that runtime, such as `XnnpackBackend`.
    pub backend_id: String,
    /// What its `init` is given.
    pub bytes: Storage,
    /// The keys and values that `init` is also given.
    pub compile_specs: Vec<(String, Vec<u8>)>,
    /// What it looks up by key. Equal keys must have equal bytes, which [`key_of`](Self::key_of) sees to.
    pub named_data: Vec<(String, Storage)>,
}

struct Digest(Xxh3);

impl Write for Digest {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Payload {
    /// One with no compile specs and no named data.
    pub fn new(backend_id: &str, bytes: Vec<u8>) -> Payload {
        let bytes = Storage::new(bytes);
        Payload { backend_id: backend_id.into(), bytes, compile_specs: Vec::new(), named_data: Vec::new() }
    }

    /// A hash of the bytes. Data under this key is stored once, whichever delegates, kernels and methods read it.
    pub fn key_of(data: &Storage) -> Result<String> {
        let mut digest = Digest(Xxh3::new());
        data.write(&mut digest)?;
        Ok(format!("{:032x}", digest.0.digest128()))
    }

    /// The blob has the names, each ended by a zero, and the constants have the bytes. No name may hold a zero.
    pub fn to_compiled(&self) -> Compiled {
        let spec_count = self.compile_specs.len().to_string();
        let mut names = vec![MARK, &self.backend_id, &spec_count];
        names.extend(self.compile_specs.iter().map(|(key, _)| key.as_str()));
        names.extend(self.named_data.iter().map(|(key, _)| key.as_str()));
        let mut constants = vec![self.bytes.clone()];
        constants.extend(self.compile_specs.iter().map(|(_, value)| Storage::new(value.clone())));
        constants.extend(self.named_data.iter().map(|(_, data)| data.clone()));
        Compiled::new(String::from_iter(names.into_iter().flat_map(|name| [name, "\0"])).into_bytes(), constants)
    }

    /// `None` if it is anything else.
    pub(crate) fn of(compiled: &Compiled) -> Option<Payload> {
        let names: Vec<&str> = str::from_utf8(&compiled.blob).ok()?.split_terminator('\0').collect();
        let [MARK, backend_id, spec_count, keys @ ..] = &names[..] else { return None };
        let (bytes, values) = compiled.constants.split_first().filter(|(_, values)| values.len() == keys.len())?;
        let entries: Vec<_> = keys.iter().map(|key| key.to_string()).zip(values.iter().cloned()).collect();
        let (specs, named_data) = entries.split_at_checked(spec_count.parse().ok()?)?;
        let specs = specs.iter().map(|(key, value)| Some((key.clone(), value.bytes().ok()?.to_vec())));
        Some(Payload {
            backend_id: backend_id.to_string(),
            bytes: bytes.clone(),
            compile_specs: specs.collect::<Option<_>>()?,
            named_data: named_data.to_vec(),
        })
    }
}
