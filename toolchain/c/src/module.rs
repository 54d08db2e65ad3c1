//! Loaded artifacts, and what their methods take and give.

use std::ffi::{c_char, c_void};

use depute_abi::Arena;
use depute_abi::types::DeputeTensorType;
use depute_ir::{Buffer, DType, NodeView, Program, Storage, TensorType};
use depute_runtime::{Error, Module, Runtime, artifact};

use crate::runtime::{DeputeRuntime, backends_of, given_path};
use crate::status::{DeputeStatus, Failure, Result, create, free, give, given, given_list, report, wrong_argument};

/// What borrowed memory must be aligned to.
pub const DEPUTE_ALIGNMENT: usize = 64;

/// A loaded artifact: its weights and its plans. Any thread may use it.
pub struct DeputeModule {
    pub(crate) module: Module,
    methods: Vec<DeputeMethod>,
    _arena: Arena,
}

/// One way to call a model. An integer is a 0-dim i64 tensor, and a complex tensor has a last dim of two.
#[repr(C)]
pub struct DeputeMethod {
    /// A lone program's is `forward`.
    pub name: *const c_char,
    /// In the order in which they are passed.
    pub inputs: *const DeputeTensorType,
    /// For each input, whether the model writes to it.
    pub is_written: *const bool,
    /// How many inputs there are.
    pub input_count: usize,
    /// Flattened.
    pub outputs: *const DeputeTensorType,
    /// How many there are.
    pub output_count: usize,
}

fn describe(name: &str, program: &Program, arena: &Arena) -> DeputeMethod {
    let graph = program.graph();
    let integer = TensorType::new(DType::I64, [0; 0]);
    let type_of = |node: NodeView<'_>| arena.tensor_type(&node.name, node.tensor().unwrap_or(&integer));
    let is_written = |node: NodeView<'_>| graph.write_backs().iter().any(|write| write.target == node.id());
    DeputeMethod {
        name: arena.text(name),
        inputs: arena.list(graph.inputs().map(type_of)),
        is_written: arena.list(graph.inputs().map(is_written)),
        input_count: graph.inputs().count(),
        outputs: arena.list(graph.outputs().iter().map(|id| type_of(graph.node(*id)))),
        output_count: graph.outputs().len(),
    }
}

fn load(runtime: &Runtime, file: &Storage) -> Result<DeputeModule> {
    if !artifact::is_artifact(file.bytes().map_err(Error::from)?) {
        return Err(Failure(DeputeStatus::Damaged, "it is no artifact; `depute lower` makes one of a .pt2".into()));
    }
    let module = runtime.load_package(&artifact::read_package(file)?)?;
    let arena = Arena::default();
    let methods = module.package().methods().map(|(name, program)| describe(name, program, &arena)).collect();
    Ok(DeputeModule { module, methods, _arena: arena })
}

/// Maps an artifact. A null `runtime` stands for the CPU alone. If the file changes, later calls fail.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn depute_module_load_file(
    runtime: *const DeputeRuntime,
    path: *const c_char,
    module: *mut *mut DeputeModule,
) -> DeputeStatus {
    // SAFETY: the caller answers for the pointers.
    unsafe {
        create(module, "module", || {
            let path = given_path(path)?;
            let file = Storage::map_file(path).map_err(|error| Failure::from(Error::Io(error)));
            let loaded = file.and_then(|file| load(&backends_of(runtime), &file));
            loaded.map_err(|Failure(status, cause)| Failure(status, format!("{}: {cause}", path.display())))
        })
    }
}

/// Loads a copy of an artifact's bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn depute_module_load_memory(
    runtime: *const DeputeRuntime,
    data: *const c_void,
    size: usize,
    module: *mut *mut DeputeModule,
) -> DeputeStatus {
    // SAFETY: the caller answers for the pointers.
    unsafe {
        create(module, "module", || {
            let copy = Buffer::copy_of(given_list(data.cast(), size, "data")?).map_err(Error::from)?;
            load(&backends_of(runtime), &Storage::new(copy))
        })
    }
}

/// Loads an artifact where it lies, at a multiple of `DEPUTE_ALIGNMENT`. The bytes must stay as they are until the
/// module and all its sessions have been freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn depute_module_borrow_memory(
    runtime: *const DeputeRuntime,
    data: *const c_void,
    size: usize,
    module: *mut *mut DeputeModule,
) -> DeputeStatus {
    // SAFETY: the caller answers for the pointers, and for the bytes outliving all that is made from them.
    unsafe {
        create(module, "module", || {
            let bytes: &'static [u8] = given_list(data.cast(), size, "data")?;
            if !data.addr().is_multiple_of(DEPUTE_ALIGNMENT) {
                return Err(wrong_argument(format!("`data` is not aligned to {DEPUTE_ALIGNMENT} bytes")));
            }
            load(&backends_of(runtime), &Storage::new(bytes))
        })
    }
}

/// Gives the number of methods, which is at least one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn depute_module_method_count(module: *const DeputeModule, count: *mut usize) -> DeputeStatus {
    // SAFETY: the caller answers for the pointers.
    report(|| unsafe { give(count, "count", given(module, "module")?.methods.len()) })
}

/// Describes a method. The description lasts as long as the module.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn depute_module_method(
    module: *const DeputeModule,
    position: usize,
    method: *mut *const DeputeMethod,
) -> DeputeStatus {
    // SAFETY: the caller answers for the pointers.
    report(|| unsafe {
        let methods = &given(module, "module")?.methods;
        let missing = || wrong_argument(format!("there is no method {position} among {}", methods.len()));
        give(method, "method", methods.get(position).ok_or_else(missing)?)
    })
}

/// Frees a module. Its sessions go on working.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn depute_module_free(module: *mut DeputeModule) {
    // SAFETY: the caller answers for the handle.
    unsafe { free(module) }
}
