use depute_lower::Partitioner;
use depute_partitioners::{CapabilityPartitioner, Restricted, SourceFnPartitioner};

use crate::{Backends, Error, Result};

const KEYS: [&str; 11] = [
    "source_fn",
    "op",
    "module",
    "except_op",
    "except_module",
    "min_nodes",
    "max_regions",
    "max_weight_mb",
    "regions",
    "option",
    "method",
];

const AUTO: &str = "auto";
const AUTO_KEYS: [&str; 4] = ["backend", "profile", "memory_mb", "method"];

fn is_valid(key: &str, value: &str) -> bool {
    match key {
        "min_nodes" | "max_regions" => value.parse::<usize>().is_ok(),
        "max_weight_mb" | "memory_mb" => value.parse::<f64>().is_ok_and(|megabytes| megabytes >= 0.0),
        "regions" => ["connected", "per_match"].contains(&value),
        "option" => value.contains('='),
        _ => !value.is_empty(),
    }
}

/// A backend and a choice of nodes for it, written `BACKEND[:KEY=VALUE[,VALUE]...]...`.
///
/// The keys are `source_fn`, `op`, `module`, `except_op`, `except_module`, `min_nodes`, `max_regions`, `max_weight_mb`,
/// `regions` (`connected` or `per_match`) and `option` (`NAME=VALUE`, for the backend).
///
/// In place of a backend, `auto` places nodes by predicted time. Its keys are `backend`, `profile` and `memory_mb`.
///
/// Both take `method`, which keeps the target to [some methods](Self::applies_to) of a package.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    backend: String,
    settings: Vec<(&'static str, String)>,
}

impl Target {
    /// Reads a target such as `cpu:source_fn=torch.nn.Linear:except_module=head`.
    pub fn parse(text: &str) -> Result<Target> {
        let wrong = |problem: String| Error::Usage(format!("in the target `{text}`: {problem}"));
        // PyTorch writes `aten::sin`, whose colons separate nothing.
        let text = text.replace("::", ".");
        let mut parts = text.split(':').map(str::trim);
        let mut target = Target { backend: parts.next().unwrap_or_default().to_owned(), settings: Vec::new() };
        let keys = if target.is_auto() { &AUTO_KEYS[..] } else { &KEYS };
        for part in parts {
            let (key, values) = part.split_once('=').ok_or_else(|| wrong(format!("`{part}` is not KEY=VALUE")))?;
            let known = keys.iter().copied().find(|known| *known == key.trim().replace('-', "_"));
            let key = known
                .ok_or_else(|| wrong(format!("unknown key `{}`; the keys are: {}", key.trim(), keys.join(", "))))?;
            for value in values.split(',').map(str::trim) {
                if !is_valid(key, value) {
                    return Err(wrong(format!("`{key}` cannot be `{value}`")));
                }
                target.settings.push((key, value.to_owned()));
            }
        }
        Ok(target)
    }

    fn is_auto(&self) -> bool {
        self.backend.eq_ignore_ascii_case(AUTO)
    }

    fn values(&self, key: &str) -> Vec<&str> {
        self.settings.iter().filter(|(own, _)| *own == key).map(|(_, value)| value.as_str()).collect()
    }

    /// The methods that it names. If there are none, it is for all.
    pub fn methods(&self) -> Vec<&str> {
        self.values("method")
    }

    /// Whether it is for the method of this name. Its partitioners do not know of methods, so the caller must ask.
    pub fn applies_to(&self, method: &str) -> bool {
        let methods = self.methods();
        methods.is_empty() || methods.contains(&method)
    }

    /// The partitioners that this target stands for, in order. Only `auto` may have more than one.
    pub fn partitioners(&self, backends: &Backends) -> Result<Vec<Box<dyn Partitioner>>> {
        if !self.is_auto() {
            return Ok(vec![self.partitioner(backends)?]);
        }
        let memory_mb = self.values("memory_mb").last().and_then(|megabytes| megabytes.parse().ok());
        crate::auto::partitioners(backends, &self.values("backend"), &self.values("profile"), memory_mb)
    }

    /// The partitioner of a target that names a backend.
    pub fn partitioner(&self, backends: &Backends) -> Result<Box<dyn Partitioner>> {
        let backend = backends.get(&self.backend)?;
        let sources = self.values("source_fn");
        let chooser: Box<dyn Partitioner> = match sources.is_empty() {
            true => Box::new(CapabilityPartitioner::new(backend)),
            false => Box::new(SourceFnPartitioner::new(backend, sources)),
        };
        Ok(Box::new(self.settings.iter().fold(Restricted::new(chooser), |restricted, (key, value)| {
            match *key {
                "op" => restricted.op(value),
                "except_op" => restricted.except_op(value),
                "module" => restricted.module(value),
                "except_module" => restricted.except_module(value),
                "min_nodes" => restricted.min_nodes(value.parse().unwrap_or_default()),
                "max_regions" => restricted.max_regions(value.parse().unwrap_or_default()),
                "max_weight_mb" => restricted.max_weight_bytes((value.parse::<f64>().unwrap_or_default() * 1e6) as u64),
                "regions" if value == "connected" => restricted.connected(),
                "regions" => restricted.one_region_per_match(),
                "option" => value
                    .split_once('=')
                    .into_iter()
                    .fold(restricted, |restricted, (name, value)| restricted.option(name.trim(), value.trim())),
                _ => restricted,
            }
        })))
    }
}
