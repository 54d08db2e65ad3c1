//! Shorthand for the sets that are written in intrinsics.

/// Methods whose whole body is intrinsics.
macro_rules! intrinsics {
    ($($(unsafe$(@$marker:tt)?)? fn $name:ident($($parameter:tt)*) $(-> $result:ty)? $body:block)*) => {
        intrinsics!(@each $([$(unsafe$($marker)?)? fn $name($($parameter)*) $(-> $result)?] $body)*);
    };
    (@each $([$($signature:tt)*] $body:block)*) => {$(
        #[inline(always)]
        $($signature)* {
            // SAFETY: the processor has the instructions, as the using module's comment says. The callers of the
            // unsafe methods answer for the pointers.
            unsafe { $body }
        }
    )*};
}
pub(super) use intrinsics;

macro_rules! arithmetic {
    ($type:ident: $($operator:ident $method:ident $intrinsic:ident),*) => {$(
        impl std::ops::$operator for $type {
            type Output = Self;
            intrinsics! { fn $method(self, other: Self) -> Self { $type($intrinsic(self.0, other.0)) } }
        }
    )*};
}
pub(super) use arithmetic;
