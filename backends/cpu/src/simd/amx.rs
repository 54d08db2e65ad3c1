//! Intel's AMX: eight registers that each hold a small matrix, and an instruction that multiplies two of them.
//!
//! Registers 0 to 3 hold sums, two down by two across. 4 and 5 hold left rows, and 6 and 7 hold rows of panels.
#![cfg_attr(not(target_arch = "x86_64"), allow(unused, reason = "there is no instruction to use the arguments"))]

use std::marker::PhantomData;

use super::{DotRoutine, Factors, InstructionSet};

/// The most rows in a register.
pub const REGISTER_ROWS: usize = 16;
/// The bytes in a row of sums, and in a row of a panel.
const ROW_BYTES: usize = 64;

macro_rules! amx {
    ($($instruction:tt)*) => {{
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!($($instruction)*, options(nostack, preserves_flags))
    }};
}

/// Whether the processor has AMX for int8 and bf16, and Linux lets this process use it.
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
pub fn is_usable() -> bool {
    const BF16_TILE_AND_INT8: u32 = 1 << 22 | 1 << 24 | 1 << 25;
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    static IS_USABLE: once_cell::sync::Lazy<bool> = once_cell::sync::Lazy::new(|| {
        // SAFETY: every x86-64 processor has `cpuid`, and the request passes no pointer.
        unsafe {
            let features = std::arch::x86_64::__cpuid_count(7, 0).edx;
            features & BF16_TILE_AND_INT8 == BF16_TILE_AND_INT8
                && libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0
        }
    });
    *IS_USABLE
}

#[cfg(not(all(target_arch = "x86_64", target_os = "linux")))]
pub fn is_usable() -> bool {
    false
}

/// What `ldtilecfg` reads.
#[repr(C, align(64))]
struct Configuration {
    palette: u8,
    reserved: [u8; 15],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

/// Which of the two by two registers of sums are used.
#[derive(Clone, Copy)]
pub struct TileExtent {
    /// Whether there is a second register of left rows.
    pub is_tall: bool,
    /// Whether there is a second panel.
    pub is_wide: bool,
}

/// This thread's registers, set up for one shape of product. A thread has one at a time.
pub struct TileRegisters {
    is_bf16: bool,
    stays_on_thread: PhantomData<*const ()>,
}

impl TileRegisters {
    /// For `height` left rows, of which a step takes `words` words. Both are from 1 to [`REGISTER_ROWS`].
    pub fn new(instructions: InstructionSet, factors: Factors, height: usize, words: usize) -> TileRegisters {
        assert!(instructions.has_tile_products(factors), "{} has no tile products", instructions.name());
        assert!([height, words].iter().all(|size| (1..=REGISTER_ROWS).contains(size)));
        let mut configuration = Configuration { palette: 1, reserved: [0; 15], row_bytes: [0; 16], rows: [0; 16] };
        configuration.row_bytes[..8].fill(ROW_BYTES as u16);
        configuration.row_bytes[4..6].fill(4 * words as u16);
        configuration.rows[..6].fill(height as u8);
        configuration.rows[6..8].fill(words as u8);
        // SAFETY: the set shows that AMX may be used, and the configuration is within its limits.
        unsafe { amx!("ldtilecfg [{}]", in(reg) &raw const configuration) };
        TileRegisters { is_bf16: factors == Factors::Bf16ByBf16, stays_on_thread: PhantomData }
    }

    /// Runs a routine with the vectors that come with AMX, each of which spans a panel.
    /// # Safety
    /// As for [`DotRoutine::run`].
    pub unsafe fn run(&self, routine: &impl DotRoutine) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a set with AMX has VNNI too, and the caller answers for the routine.
        unsafe {
            super::x86_dots::with_avx512_vnni(routine)
        }
    }

    #[inline(always)]
    pub fn is_bf16(&self) -> bool {
        self.is_bf16
    }

    #[inline(always)]
    pub fn clear_sums(&self) {
        // SAFETY: the registers are configured.
        unsafe { amx!("tilezero tmm0", "tilezero tmm1", "tilezero tmm2", "tilezero tmm3") }
    }

    /// Adds the products of the registers of left rows with the panels.
    /// # Safety
    /// As far as `extent` uses them, `left` hold the configured rows, `stride` bytes apart, and `right` hold the
    /// configured rows of a panel.
    #[inline(always)]
    pub unsafe fn step(&self, extent: TileExtent, left: [*const u8; 2], stride: usize, right: [*const u8; 2]) {
        macro_rules! multiply_add {
            ($registers:literal) => {
                if self.is_bf16 {
                    amx!(concat!("tdpbf16ps ", $registers))
                } else {
                    amx!(concat!("tdpbusd ", $registers))
                }
            };
        }
        // SAFETY: the registers are configured, and the caller answers for the pointers.
        unsafe {
            amx!("tileloadd tmm4, [{} + {}]", in(reg) left[0], in(reg) stride);
            amx!("tileloaddt1 tmm6, [{} + {}]", in(reg) right[0], in(reg) ROW_BYTES);
            multiply_add!("tmm0, tmm4, tmm6");
            if extent.is_wide {
                amx!("tileloaddt1 tmm7, [{} + {}]", in(reg) right[1], in(reg) ROW_BYTES);
                multiply_add!("tmm1, tmm4, tmm7");
            }
            if extent.is_tall {
                amx!("tileloadd tmm5, [{} + {}]", in(reg) left[1], in(reg) stride);
                multiply_add!("tmm2, tmm5, tmm6");
            }
            if extent.is_tall && extent.is_wide {
                multiply_add!("tmm3, tmm5, tmm7");
            }
        }
    }

    /// Stores the sums of each register of left rows, with its panels side by side.
    /// # Safety
    /// As far as `extent` uses them, `to` have room for the configured rows, `stride` bytes apart.
    #[inline(always)]
    pub unsafe fn store_sums(&self, extent: TileExtent, to: [*mut i32; 2], stride: usize) {
        // SAFETY: the registers are configured, and the caller answers for the pointers.
        unsafe {
            amx!("tilestored [{} + {}], tmm0", in(reg) to[0], in(reg) stride);
            if extent.is_wide {
                amx!("tilestored [{} + {} + 64], tmm1", in(reg) to[0], in(reg) stride);
            }
            if extent.is_tall {
                amx!("tilestored [{} + {}], tmm2", in(reg) to[1], in(reg) stride);
            }
            if extent.is_tall && extent.is_wide {
                amx!("tilestored [{} + {} + 64], tmm3", in(reg) to[1], in(reg) stride);
            }
        }
    }
}

impl Drop for TileRegisters {
    /// Spares the system from saving 8 KB each time that it switches threads.
    fn drop(&mut self) {
        // SAFETY: AMX may be used, or there would be no `self`.
        unsafe { amx!("tilerelease") }
    }
}
