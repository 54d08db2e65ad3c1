use std::sync::Arc;

use crate::error::unsupported;
use crate::{Graph, Origin, Storage, Symbol, TensorType};

/// Settings for a backend's compiler, by name.
pub type Options = std::collections::BTreeMap<String, String>;

/// What a backend makes of a region: everything that its runtime needs to run it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Compiled {
    /// The backend's own encoding of the region.
    pub blob: Vec<u8>,
    /// Large data such as weights. An artifact stores each once, on a 64-byte boundary, and maps it on load.
    pub constants: Vec<Storage>,
    /// The outputs that are made by updating an input.
    pub overwrites: Vec<Overwrite>,
    /// The version of the blob's encoding, which the backend counts from 0.
    pub version: u32,
}

impl Compiled {
    /// A blob with its constants.
    pub fn new(blob: Vec<u8>, constants: Vec<Storage>) -> Self {
        Compiled { blob, constants, overwrites: Vec::new(), version: 0 }
    }

    /// For a loader that reads versions up to `latest`: fails for a later blob, and asks the user to upgrade.
    pub fn check_version(&self, latest: u32) -> crate::Result<()> {
        let found = self.version;
        if found > latest {
            return Err(unsupported!(
                "its blob has version {found}, and this backend reads up to {latest}; upgrade it"
            ));
        }
        Ok(())
    }
}

/// An output that arrives holding the value of an input, which the delegate then is not given separately.
///
/// The runtime hands over the input's own memory when nothing else needs the old value, and a copy otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overwrite {
    /// The position among the delegate's inputs.
    pub input: usize,
    /// The position among the delegate's outputs.
    pub output: usize,
}

/// An op that went into a delegate. Provenance is kept here, where no partitioner can select by it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DelegatedOp {
    /// The node's name when it was claimed.
    pub name: Arc<str>,
    /// The op's name when it was claimed.
    pub target: Arc<str>,
    /// Where it came from.
    pub origin: Option<Arc<Origin>>,
}

impl DelegatedOp {
    /// What is kept of one call.
    pub fn new(name: Arc<str>, target: Arc<str>, origin: Option<Arc<Origin>>) -> DelegatedOp {
        DelegatedOp { name, target, origin }
    }

    /// What is kept of a region's calls, those in control-flow bodies included.
    #[doc(hidden)]
    pub fn all(region: &Graph) -> Vec<DelegatedOp> {
        let mut ops = Vec::new();
        region.walk(&mut |node| {
            ops.extend(node.op().map(|op| DelegatedOp::new(node.name.clone(), op.name().into(), node.origin.clone())));
        });
        ops
    }
}

/// A compiled region, which a `call_delegate` node runs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Delegate {
    /// Unique within a program, such as `lowered_module_0`.
    pub name: String,
    /// The name of the backend that compiled it and can run it.
    pub backend: String,
    /// What it takes.
    pub inputs: Vec<TensorType>,
    /// What it gives. The export pass restores `val` from these.
    pub outputs: Vec<TensorType>,
    /// The symbols whose values it needs. They are handed over directly, so none is lost at a boundary.
    pub symbols: Vec<Symbol>,
    /// The options that it was compiled with.
    pub options: Options,
    /// The backend's work.
    pub compiled: Compiled,
    /// The ops that it replaced, in order.
    pub ops: Vec<DelegatedOp>,
    /// Their arithmetic, for typical sizes.
    pub flops: u64,
    /// The names of the weights that were compiled into it and that another method might write.
    #[doc(hidden)]
    pub buffers: Vec<String>,
}

impl Delegate {
    /// A delegate with a signature, and no symbols, code or ops yet.
    pub fn new(name: String, backend: String, inputs: Vec<TensorType>, outputs: Vec<TensorType>) -> Self {
        Delegate {
            name,
            backend,
            inputs,
            outputs,
            symbols: Vec::new(),
            options: Default::default(),
            compiled: Default::default(),
            ops: Vec::new(),
            flops: 0,
            buffers: Vec::new(),
        }
    }
}
