//! The backend as partitioners and users see it.

use depute_ir::{Compiled, Delegate, NodeView, Options, Program};
use depute_lower::{Backend, Declined, DeviceProfile, PluginError};
use depute_runtime::artifact;

use crate::{NAME, Result, compile, plan};

/// Published figures by the GPU's name, the default first.
const PROFILES: [(&str, &str); 3] = [
    ("a100", include_str!("../../profiles/a100.json")),
    ("h100", include_str!("../../profiles/h100.json")),
    ("t4", include_str!("../../profiles/t4.json")),
];

/// Compiles regions for NVIDIA's GPUs. With the option `tf32=true`, tensor cores may round f32 operands to TF32.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct CudaBackend;

impl CudaBackend {
    /// The built-in profiles by name, such as `h100`.
    pub fn profiles() -> impl Iterator<Item = (&'static str, DeviceProfile)> {
        PROFILES.into_iter().filter_map(|(name, text)| Some((name, DeviceProfile::from_json(text).ok()?)))
    }

    /// The CUDA C of a delegate that this backend compiled.
    #[doc(hidden)]
    pub fn source(delegate: &Delegate) -> Result<String> {
        plan::source(&artifact::embedded::program_of(delegate)?)
    }
}

impl Backend for CudaBackend {
    fn name(&self) -> &str {
        NAME
    }

    fn supports(&self, node: NodeView<'_>) -> Result<(), Declined> {
        let mut objection = None;
        node.for_each_part(&mut |part| objection = objection.take().or_else(|| compile::objection(part)));
        objection.map_or(Ok(()), |why| Err(Declined::because(why)))
    }

    fn compile(&self, region: &Program, options: &Options) -> Result<Compiled, PluginError> {
        let mut allows_tf32 = false;
        for (name, value) in options {
            allows_tf32 = match (name.as_str(), value.to_lowercase().parse()) {
                ("tf32", Ok(value)) => value,
                _ => return Err(format!("there is no option `{name}={value}`; the only one is `tf32=true`").into()),
            };
        }
        Ok(compile::region(region, allows_tf32)?)
    }

    fn profile(&self) -> Option<DeviceProfile> {
        CudaBackend::profiles().next().map(|(_, profile)| profile)
    }
}
