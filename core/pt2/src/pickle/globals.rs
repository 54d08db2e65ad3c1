//! The classes and functions that a pickle may name. Each only stands for a meaning here; none is ever called.

use depute_ir::DType;

use crate::Result;
use crate::error::unsupported;

/// A name from a file may be of any length, and goes into a message.
const LONGEST_SHOWN_NAME: usize = 120;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Global {
    /// Makes a tensor of a subclass, and sets its attributes.
    RebuildFromType,
    /// Makes a subclass's outer tensor, which has no values.
    RebuildWrapper,
    /// Makes a plain tensor as a view of a storage.
    RebuildTensor,
    /// Makes a tensor, plain or outer, on the `meta` device.
    RebuildMetaTensor,
    /// One of torchao's tensor subclasses.
    Subclass,
    /// The class of a storage with elements of this type.
    Storage(DType),
    DType(DType),
    /// It says how the weight was quantized or where it lay. The exported graph already spells that out.
    Setting,
}

const SETTINGS: [(&str, &[&str]); 6] = [
    ("collections", &["OrderedDict"]),
    ("torch", &["device", "int1", "int2", "int3", "int4", "int5", "int6", "int7"]),
    ("torch.serialization", &["_get_layout"]),
    ("torchao.quantization.granularity", &["PerAxis", "PerGroup", "PerRow", "PerTensor", "PerToken"]),
    ("torchao.quantization.quant_primitives", &["MappingType"]),
    ("torchao.quantization.quantize_.workflows.int8.int8_tensor", &["QuantizeTensorToInt8Kwargs"]),
];

const STORAGES: [(&str, DType); 9] = [
    ("ByteStorage", DType::U8),
    ("CharStorage", DType::I8),
    ("ShortStorage", DType::I16),
    ("IntStorage", DType::I32),
    ("LongStorage", DType::I64),
    ("HalfStorage", DType::F16),
    ("BFloat16Storage", DType::BF16),
    ("FloatStorage", DType::F32),
    ("DoubleStorage", DType::F64),
];

impl Global {
    pub fn named(module: &str, name: &str) -> Result<Global> {
        Global::find(module, name).ok_or_else(|| {
            let shown: String = format!("{module}.{name}").escape_debug().take(LONGEST_SHOWN_NAME).collect();
            unsupported!(
                "its pickle names `{shown}`, and only torchao's Int8Tensor and IntxUnpackedToInt8Tensor are read; \
                 save other tensor subclasses after `run_decompositions()`, which makes plain tensors of them"
            )
        })
    }

    fn find(module: &str, name: &str) -> Option<Global> {
        if SETTINGS.iter().any(|(known, names)| *known == module && names.contains(&name)) {
            return Some(Global::Setting);
        }
        match (module, name) {
            ("torch._tensor", "_rebuild_from_type_v2") => Some(Global::RebuildFromType),
            ("torch._utils", "_rebuild_wrapper_subclass") => Some(Global::RebuildWrapper),
            ("torch._utils", "_rebuild_tensor_v2") => Some(Global::RebuildTensor),
            ("torch._utils", "_rebuild_meta_tensor_no_storage") => Some(Global::RebuildMetaTensor),
            ("torchao.quantization", "Int8Tensor" | "IntxUnpackedToInt8Tensor") => Some(Global::Subclass),
            ("torch", _) => STORAGES.into_iter().find_map(|(storage, dtype)| {
                if name == storage {
                    return Some(Global::Storage(dtype));
                }
                (name == dtype.torch_name()).then_some(Global::DType(dtype))
            }),
            _ => None,
        }
    }
}
