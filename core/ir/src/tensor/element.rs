//! The type of each dtype's elements, for kernels that are compiled once for each.

use half::{bf16, f16};

use crate::Scalar;

/// An element as it lies in memory.
pub trait Element: bytemuck::Pod + PartialOrd + Send + Sync {
    /// The type in which reference kernels compute with it.
    type Wide: Scalar;

    /// The same number.
    fn widen(self) -> Self::Wide;
    /// Converts as [`TensorMut::set`](crate::TensorMut::set) does.
    fn narrow<S: Scalar>(value: S) -> Self;
}

/// A bool as a byte, which is zero or one.
#[derive(Clone, Copy, PartialEq, PartialOrd, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Flag(u8);

macro_rules! elements {
    ($($type:ty => $wide:ty, |$own:ident| $widen:expr, |$value:ident| $narrow:expr;)*) => {$(
        impl Element for $type {
            type Wide = $wide;

            #[inline(always)]
            fn widen(self) -> $wide {
                let $own = self;
                $widen
            }

            #[inline(always)]
            fn narrow<S: Scalar>($value: S) -> Self {
                $narrow
            }
        }
    )*};
}

elements! {
    Flag => i64, |own| i64::from(own.0 != 0), |value| Flag(u8::from(value != S::default()));
    u8 => i64, |own| own.into(), |value| value.to_i64() as u8;
    i8 => i64, |own| own.into(), |value| value.to_i64() as i8;
    i16 => i64, |own| own.into(), |value| value.to_i64() as i16;
    i32 => i64, |own| own.into(), |value| value.to_i64() as i32;
    i64 => i64, |own| own, |value| value.to_i64();
    f16 => f64, |own| own.into(), |value| f16::from_f32(value.to_f64() as f32);
    bf16 => f64, |own| f32::from_bits(u32::from(own.to_bits()) << 16).into(),
        |value| bf16::from_f32(value.to_f64() as f32);
    f32 => f64, |own| own.into(), |value| value.to_f64() as f32;
    f64 => f64, |own| own, |value| value.to_f64();
}

/// Instantiates a function for the [`Element`] of a dtype. An unsigned one wider than a byte is taken as signed, which
/// is all the same to the ops that accept it.
#[doc(hidden)]
#[macro_export]
macro_rules! by_element {
    ($dtype:expr, $function:ident($($arg:expr),*)) => {
        match $dtype {
            $crate::DType::Bool => $function::<$crate::Flag>($($arg),*),
            $crate::DType::U8 => $function::<u8>($($arg),*),
            $crate::DType::I8 => $function::<i8>($($arg),*),
            $crate::DType::I16 | $crate::DType::U16 => $function::<i16>($($arg),*),
            $crate::DType::I32 | $crate::DType::U32 => $function::<i32>($($arg),*),
            $crate::DType::F16 => $function::<half::f16>($($arg),*),
            $crate::DType::BF16 => $function::<half::bf16>($($arg),*),
            $crate::DType::F32 => $function::<f32>($($arg),*),
            $crate::DType::F64 => $function::<f64>($($arg),*),
            _ => $function::<i64>($($arg),*),
        }
    };
}
