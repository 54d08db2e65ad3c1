//! Packs the weights that an artifact holds unpacked, because something else reads them too.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use depute_ir::once::Lazy;
use depute_ir::{Result, Tensor};

/// What the loaded delegates have packed, by its identity. Those that read one weight alike share one copy.
static PACKED: Lazy<Mutex<BTreeMap<String, Weak<Tensor>>>> = Lazy::new(Mutex::default);

/// `columns` is as [`packed`](crate::panels::packed) takes it.
pub fn pack_once(columns: Tensor) -> Result<Arc<Tensor>> {
    let packed = Arc::new(crate::panels::packed(columns, None)?);
    // Waiting could be for ever in the child of a fork, and a second copy costs only memory.
    let Ok(mut known) = PACKED.try_lock() else { return Ok(packed) };
    let earlier = known.get(&packed.identity()).and_then(Weak::upgrade);
    if earlier.is_none() {
        known.retain(|_, tensor| tensor.strong_count() > 0);
        known.insert(packed.identity(), Arc::downgrade(&packed));
    }
    Ok(earlier.unwrap_or(packed))
}
