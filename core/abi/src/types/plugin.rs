use std::ffi::{c_char, c_void};

use super::{DeputeArgument, DeputeNode, DeputeQuantizedOp, DeputeTensor};

/// The version of `DeputePlugin` and `DeputeHost`. Fields that are added at their ends do not change it.
pub const DEPUTE_PLUGIN_VERSION: u32 = 1;

/// A graph, for the length of a hook. So is all that is read from it.
pub struct DeputeGraph(());
/// The claims of one call of `partition`.
pub struct DeputeTags(());
/// What one call of `compile` makes.
pub struct DeputeOutput(());
/// The session that is running a delegate.
pub struct DeputeContext(());

/// One of the compile options that the user gave.
#[repr(C)]
pub struct DeputeOption {
    /// What precedes the `=`.
    pub name: *const c_char,
    /// What follows it.
    pub value: *const c_char,
}

/// All of them.
#[repr(C)]
pub struct DeputeOptions {
    /// Sorted by name.
    pub items: *const DeputeOption,
    /// How many there are.
    pub count: usize,
}

/// Bytes of depute's, which must not be written to.
#[repr(C)]
pub struct DeputeBytes {
    /// Null for a weight that was saved without its values.
    pub data: *const c_void,
    /// How many there are.
    pub size: usize,
    /// For `retain`.
    pub owner: *const c_void,
}

/// What `compile` emitted, or a graph in the encoding of artifacts.
#[repr(C)]
pub struct DeputeCompiled {
    /// The version of the blob's encoding.
    pub version: u32,
    /// It is not aligned.
    pub blob: *const u8,
    /// Its length.
    pub blob_size: usize,
    /// In the order in which they were emitted, each aligned for any dtype.
    pub constants: *const DeputeBytes,
    /// How many there are.
    pub constant_count: usize,
}

/// A backend's limits and accuracy. It starts as zeros, which stand for no limit and the accuracy of each dtype.
#[repr(C)]
#[derive(Default)]
pub struct DeputeTraits {
    /// Regions with fewer calls stay undelegated.
    pub min_nodes: usize,
    /// Only this many regions are delegated.
    pub max_regions: usize,
    /// Regions are split so that none holds more bytes of weights.
    pub max_weight_bytes: u64,
    /// Nodes share a region only if data flows between them or they were claimed together.
    pub connected: bool,
    /// What `verify` and the kit allow a float, as a share of its size plus its tensor's scale.
    pub relative_tolerance: f64,
    /// What they allow a quantized integer.
    pub step_tolerance: u32,
    /// For options that give up accuracy, the least signal-to-noise ratio of each layer, in dB.
    pub least_snr_db: f64,
}

/// One run of a delegate. depute owns the tensors, and has checked their dtypes, shapes and alignment.
#[repr(C)]
pub struct DeputeCall {
    /// They must not be written to. One that the delegate overwrites has no bytes: its value is in the output.
    pub inputs: *const DeputeTensor,
    /// How many there are.
    pub input_count: usize,
    /// To be filled.
    pub outputs: *const DeputeTensor,
    /// How many there are.
    pub output_count: usize,
    /// As much as `prepare` asked for, on a 64-byte boundary. It holds leftovers.
    pub scratch: *mut c_void,
    /// Its length.
    pub scratch_bytes: usize,
    /// Whether `record` is of any use.
    pub is_profiled: bool,
    /// For `is_interrupted` and `record`.
    pub context: *mut DeputeContext,
}

/// What a delegate is being prepared for.
#[repr(C)]
pub struct DeputePlan {
    /// They have no data yet.
    pub inputs: *const DeputeTensor,
    /// How many there are.
    pub input_count: usize,
    /// Likewise.
    pub outputs: *const DeputeTensor,
    /// How many there are.
    pub output_count: usize,
    /// The values of the delegate's symbols, in the order of its encoding.
    pub sizes: *const i64,
    /// How many there are.
    pub size_count: usize,
    /// How many threads it may use, the calling one included.
    pub threads: usize,
}

/// depute's functions, for a plugin to call from its hooks. A plugin links nothing of depute's.
///
/// A function that gives a pointer gives null if there is no such thing. If it has failed, the hook fails too.
#[repr(C)]
pub struct DeputeHost {
    /// `DEPUTE_PLUGIN_VERSION`.
    pub version: u32,
    /// The size of this struct in the host's release.
    pub size: usize,
    /// The node with this number.
    pub node: unsafe extern "C" fn(graph: *const DeputeGraph, node: u32) -> *const DeputeNode,
    /// The node that is the output at this position, or `DEPUTE_NO_NODE`.
    pub output: unsafe extern "C" fn(graph: *const DeputeGraph, position: usize) -> u32,
    /// A call's argument, by its name in PyTorch's schema. Defaults are filled in.
    pub argument:
        unsafe extern "C" fn(graph: *const DeputeGraph, node: u32, name: *const c_char) -> *const DeputeArgument,
    /// A constant's values. `partition` should not need them.
    pub weight: unsafe extern "C" fn(graph: *const DeputeGraph, node: u32) -> *const DeputeTensor,
    /// The graph's quantized ops, in order.
    pub quantized_op: unsafe extern "C" fn(graph: *const DeputeGraph, position: usize) -> *const DeputeQuantizedOp,
    /// The whole graph in this format version of artifacts. It is how a Rust plugin reads one.
    pub encode: unsafe extern "C" fn(graph: *const DeputeGraph, format: u32) -> *const DeputeCompiled,
    /// Keeps the bytes of this owner alive beyond the hook. It gives what `release` takes.
    pub retain: unsafe extern "C" fn(owner: *const c_void) -> *mut c_void,
    /// Ends what `retain` began, on any thread.
    pub release: unsafe extern "C" fn(retained: *mut c_void),
    /// Asks for these nodes in one region, or else for none. If `alone`, that is not fused with its neighbours.
    pub claim: unsafe extern "C" fn(tags: *mut DeputeTags, nodes: *const u32, count: usize, alone: bool),
    /// Says why a node is not claimed.
    pub decline: unsafe extern "C" fn(tags: *mut DeputeTags, node: u32, why: *const c_char),
    /// Copies the backend's own encoding of the region. Number its versions from zero.
    pub emit_blob: unsafe extern "C" fn(output: *mut DeputeOutput, version: u32, data: *const c_void, size: usize),
    /// Adds large data, which an artifact stores once and maps. It is copied, unless it lies in one of the weights.
    pub emit_constant: unsafe extern "C" fn(output: *mut DeputeOutput, data: *const c_void, size: usize),
    /// Says that an output is made by updating an input. The plugin must then have `undo`.
    pub emit_overwrite: unsafe extern "C" fn(output: *mut DeputeOutput, input: usize, result: usize),
    /// Whether the caller wants the call to stop. `run` should then fail.
    pub is_interrupted: unsafe extern "C" fn(context: *mut DeputeContext) -> bool,
    /// Records the time of the region's call at this position among its calls, counted from the start of `run`.
    pub record: unsafe extern "C" fn(context: *mut DeputeContext, call: usize, start_ns: u64, duration_ns: u64),
}

/// A backend in a shared library. Only `load` and `run` must be there, and `partition` and `compile` to lower.
///
/// A hook gives null, or a message that lasts until the next hook on its thread. No hook may unwind. Any may be called
/// on several threads at once, though never for the same prepared delegate.
#[repr(C)]
pub struct DeputePlugin {
    /// `DEPUTE_PLUGIN_VERSION`.
    pub version: u32,
    /// `sizeof(DeputePlugin)`.
    pub size: usize,
    /// What follows `--to`: lower-case letters, digits, `-` and `_`.
    pub name: *const c_char,
    /// Says what it would run on here, or fails with why it cannot.
    pub probe: Option<unsafe extern "C" fn(device: *mut *const c_char) -> *const c_char>,
    /// Fills in its limits and accuracy.
    pub describe:
        Option<unsafe extern "C" fn(options: *const DeputeOptions, traits: *mut DeputeTraits) -> *const c_char>,
    /// Emits a graph that computes the same, as `encode` would give it, or nothing.
    pub run_passes: Option<
        unsafe extern "C" fn(
            graph: *const DeputeGraph,
            options: *const DeputeOptions,
            output: *mut DeputeOutput,
        ) -> *const c_char,
    >,
    /// Claims the calls that it can compile, and declines the others. The user's selectors narrow that further.
    pub partition: Option<
        unsafe extern "C" fn(
            graph: *const DeputeGraph,
            options: *const DeputeOptions,
            tags: *mut DeputeTags,
        ) -> *const c_char,
    >,
    /// A last look at each region. Setting `objection` leaves it undelegated.
    pub review: Option<
        unsafe extern "C" fn(
            region: *const DeputeGraph,
            options: *const DeputeOptions,
            objection: *mut *const c_char,
        ) -> *const c_char,
    >,
    /// Compiles a region. Its inputs and outputs keep their order.
    pub compile: Option<
        unsafe extern "C" fn(
            region: *const DeputeGraph,
            options: *const DeputeOptions,
            output: *mut DeputeOutput,
        ) -> *const c_char,
    >,
    /// Loads a delegate for all sessions. `compiled` lasts until `unload`. It comes from a file, so check it.
    /// `call` holds the delegate's inputs, one call of it, and its outputs.
    pub load: Option<
        unsafe extern "C" fn(
            compiled: *const DeputeCompiled,
            call: *const DeputeGraph,
            loaded: *mut *mut c_void,
        ) -> *const c_char,
    >,
    /// Frees what `load` made.
    pub unload: Option<unsafe extern "C" fn(loaded: *mut c_void)>,
    /// Plans for one session and one set of sizes. `prepared` starts as `loaded`, and `scratch_bytes` as zero.
    pub prepare: Option<
        unsafe extern "C" fn(
            loaded: *mut c_void,
            plan: *const DeputePlan,
            prepared: *mut *mut c_void,
            scratch_bytes: *mut usize,
        ) -> *const c_char,
    >,
    /// Frees what `prepare` made.
    pub discard: Option<unsafe extern "C" fn(prepared: *mut c_void)>,
    /// Fills the outputs.
    pub run: Option<unsafe extern "C" fn(prepared: *mut c_void, call: *const DeputeCall) -> *const c_char>,
    /// Puts back what the latest run changed in the inputs that it overwrites. The call has only outputs.
    pub undo: Option<unsafe extern "C" fn(prepared: *mut c_void, call: *const DeputeCall) -> *const c_char>,
}

/// The type of `depute_plugin_entry`, the one function that a plugin exports. Both tables last for good.
pub type DeputePluginEntry = unsafe extern "C" fn(host: *const DeputeHost) -> *const DeputePlugin;
