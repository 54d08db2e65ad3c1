//! The target `auto`: every accelerator takes what pays, and the CPU takes the rest.

use std::path::Path;

use depute_lower::{DeviceProfile, Partitioner};
use depute_partitioners::{CapabilityPartitioner, CostPartitioner, Priced};

use crate::error::about;
use crate::{Backends, Error, Result};

const HOST: &str = "cpu";

fn built_in_profiles() -> Vec<(&'static str, DeviceProfile)> {
    let host = Backends::default().get(HOST).ok().and_then(|backend| backend.profile());
    let profiles = host.map(|profile| (HOST, profile)).into_iter();
    #[cfg(feature = "cuda-compiler")]
    let profiles = profiles.chain(depute_cuda::CudaBackend::profiles());
    profiles.collect()
}

/// A built-in profile by name, such as `h100`, or else the one in the file at that path.
pub fn device_profile(name: &str) -> Result<DeviceProfile> {
    let mut names = Vec::new();
    let path = Path::new(name);
    for (own, profile) in built_in_profiles() {
        if own.eq_ignore_ascii_case(name) {
            return Ok(profile);
        }
        names.push(own);
    }
    if !path.exists() {
        return Err(Error::Usage(format!("`{name}` is neither a file nor a built-in profile: {}", names.join(", "))));
    }
    about(path, || DeviceProfile::from_json(&crate::text_file::read_text(path)?).map_err(Error::Format))
}

/// Without `named` backends, those that are usable here or have one of `profiles` take part.
pub(crate) fn partitioners(
    backends: &Backends,
    named: &[&str],
    profiles: &[&str],
    memory_mb: Option<f64>,
) -> Result<Vec<Box<dyn Partitioner>>> {
    let profiles = profiles.iter().map(|name| device_profile(name)).collect::<Result<Vec<_>>>()?;
    profiles.iter().try_for_each(|profile| backends.get(&profile.backend).map(drop))?;
    let given = |name: &str| profiles.iter().rfind(|profile| profile.backend.eq_ignore_ascii_case(name)).cloned();
    let priced = |name: &str, memory_mb: Option<f64>| {
        let backend = backends.get(name)?;
        let missing =
            || Error::Usage(format!("the backend `{name}` has no profile; give one with `auto:profile=FILE`"));
        let mut profile = given(name).or(backend.profile()).ok_or_else(missing)?;
        profile.memory_mb = memory_mb.or(profile.memory_mb);
        Ok::<_, Error>(Priced::new(backend, profile))
    };
    let takes_part = |name: &&str| given(name).is_some() || priced(name, None).is_ok() && backends.probe(name).is_ok();
    let devices = if named.is_empty() { backends.names().filter(takes_part).collect() } else { named.to_vec() };
    let mut all: Vec<Box<dyn Partitioner>> = Vec::new();
    for device in devices.into_iter().filter(|name| !name.eq_ignore_ascii_case(HOST)) {
        all.push(Box::new(CostPartitioner::new(priced(device, memory_mb)?, priced(HOST, None)?)));
    }
    all.push(Box::new(CapabilityPartitioner::new(backends.get(HOST)?)));
    Ok(all)
}
