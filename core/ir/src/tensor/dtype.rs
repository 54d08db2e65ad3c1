use std::fmt;
use std::ops::RangeInclusive;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it all")]
pub enum DType {
    Bool,
    U8,
    I8,
    I16,
    I32,
    I64,
    F16,
    BF16,
    F32,
    F64,
    U16,
    U32,
    U64,
}

use DType::*;

impl DType {
    /// Every dtype.
    pub const ALL: &[DType] = &[Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64, U16, U32, U64];

    /// Bytes per element.
    #[inline]
    pub fn size(self) -> usize {
        match self {
            Bool | U8 | I8 => 1,
            I16 | U16 | F16 | BF16 => 2,
            I32 | U32 | F32 => 4,
            I64 | U64 | F64 => 8,
        }
    }

    /// Whether this is one of the four floating-point types.
    pub fn is_float(self) -> bool {
        matches!(self, F16 | BF16 | F32 | F64)
    }

    /// Whether this is u8 or i8, which quantized values are held in.
    #[doc(hidden)]
    pub fn is_8_bit(self) -> bool {
        matches!(self, U8 | I8)
    }

    /// Whether this is u16, u32 or u64, for which PyTorch has few ops.
    #[doc(hidden)]
    pub fn is_wide_unsigned(self) -> bool {
        matches!(self, U16 | U32 | U64)
    }

    /// The values of an integer dtype, if an i64 holds them.
    #[doc(hidden)]
    pub fn integer_range(self) -> Option<RangeInclusive<i64>> {
        match self {
            U8 => Some(0..=u8::MAX.into()),
            I8 => Some(i8::MIN.into()..=i8::MAX.into()),
            I16 => Some(i16::MIN.into()..=i16::MAX.into()),
            I32 => Some(i32::MIN.into()..=i32::MAX.into()),
            I64 => Some(i64::MIN..=i64::MAX),
            U16 => Some(0..=u16::MAX.into()),
            U32 => Some(0..=u32::MAX.into()),
            _ => None,
        }
    }

    /// The least positive float with full precision.
    pub(crate) fn smallest_normal(self) -> f64 {
        match self {
            F16 => half::f16::MIN_POSITIVE.into(),
            F64 => f64::MIN_POSITIVE,
            _ => f32::MIN_POSITIVE.into(),
        }
    }

    /// The name in the text form, such as `f32`.
    pub fn name(self) -> &'static str {
        self.names().0
    }

    /// PyTorch's name, such as `float32`.
    pub fn torch_name(self) -> &'static str {
        self.names().1
    }

    /// The dtype with either of these names.
    pub fn from_name(name: &str) -> Option<DType> {
        Self::ALL.iter().copied().find(|dtype| dtype.name() == name || dtype.torch_name() == name)
    }

    /// The smallest dtype that holds both, as `torch.promote_types` gives it.
    pub fn promote(self, other: DType) -> DType {
        match (self.min(other), self.max(other)) {
            (U8, I8) => I16,
            (F16, BF16) => F32,
            (float, U16 | U32 | U64) if float.is_float() => float,
            // PyTorch refuses these pairs.
            (I8 | I16 | I32 | I64, U16 | U32 | U64) => I64,
            (_, wider) => wider,
        }
    }

    /// The dtype in which PyTorch does arithmetic on this one: f32 for the 16-bit floats.
    pub fn arithmetic(self) -> DType {
        if matches!(self, F16 | BF16) { F32 } else { self }
    }

    /// This dtype if it is a float, else the default float.
    pub(crate) fn or_float(self) -> DType {
        if self.is_float() { self } else { F32 }
    }

    /// The dtype of a sum: integers widen to i64.
    pub(crate) fn summed(self) -> DType {
        if self.is_float() { self } else { I64 }
    }

    /// Bool, integer or float: an operand of lower priority changes a result's dtype only from a higher category.
    pub(crate) fn category(self) -> u8 {
        u8::from(self != Bool) + u8::from(self.is_float())
    }

    fn names(self) -> (&'static str, &'static str) {
        match self {
            Bool => ("bool", "bool"),
            U8 => ("u8", "uint8"),
            I8 => ("i8", "int8"),
            I16 => ("i16", "int16"),
            I32 => ("i32", "int32"),
            I64 => ("i64", "int64"),
            F16 => ("f16", "float16"),
            BF16 => ("bf16", "bfloat16"),
            F32 => ("f32", "float32"),
            F64 => ("f64", "float64"),
            U16 => ("u16", "uint16"),
            U32 => ("u32", "uint32"),
            U64 => ("u64", "uint64"),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
