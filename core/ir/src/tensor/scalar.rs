//! The numbers that reference kernels compute with.

/// The two types in which reference kernels compute: `f64` for every float, `i64` for every integer and bool.
pub trait Scalar: Copy + PartialOrd + Default + Send + 'static {
    /// Converts as a C cast does.
    fn from_f64(value: f64) -> Self;
    /// Converts as a C cast does.
    fn from_i64(value: i64) -> Self;
    /// Converts as a C cast does.
    fn to_f64(self) -> f64;
    /// Converts as a C cast does.
    fn to_i64(self) -> i64;
    /// The sum, wrapping for integers.
    fn plus(self, other: Self) -> Self;
    /// The product, wrapping for integers.
    fn times(self, other: Self) -> Self;

    /// Converts as a C cast does.
    fn from_u64(value: u64) -> Self {
        Self::from_i64(value as i64)
    }

    /// Converts as a C cast does.
    fn to_u64(self) -> u64 {
        self.to_i64() as u64
    }

    /// Whether this is NaN.
    #[inline(always)]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }
}

macro_rules! scalar {
    ($type:ty, $plus:expr, $times:expr) => {
        impl Scalar for $type {
            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value as $type
            }
            #[inline(always)]
            fn from_i64(value: i64) -> Self {
                value as $type
            }
            #[inline(always)]
            fn to_f64(self) -> f64 {
                self as f64
            }
            #[inline(always)]
            fn to_i64(self) -> i64 {
                self as i64
            }
            #[inline(always)]
            fn from_u64(value: u64) -> Self {
                value as $type
            }
            #[inline(always)]
            fn to_u64(self) -> u64 {
                if self < 0 as $type { self as i64 as u64 } else { self as u64 }
            }
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }
            #[inline(always)]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }
        }
    };
}
scalar!(f64, std::ops::Add::add, std::ops::Mul::mul);
scalar!(i64, i64::wrapping_add, i64::wrapping_mul);
