//! In builds with debug assertions, catches a kernel that writes beside its memory.
//!
//! Scratch is one allocation, so a memory checker cannot see such a write. Instead each temporary lies between two red
//! zones and each thread's scratch is followed by one. They are painted before a kernel runs and checked after.

/// The bytes of one zone: a cache line, so that values stay aligned.
pub const RED_ZONE: usize = if cfg!(debug_assertions) { 64 } else { 0 };

/// It reads as NaN in every float dtype, so a stray read shows in the results too.
const PAINT: u8 = 0xff;

/// The zones around what one kernel touches.
pub struct RedZones<I> {
    pub scratch: *mut u8,
    /// Where each zone starts in the scratch.
    pub offsets: I,
}

impl<I: Iterator<Item = usize> + Clone> RedZones<I> {
    /// # Safety
    /// Every zone must lie in the scratch, and no kernel may be running.
    pub unsafe fn paint(&self) {
        for offset in self.offsets.clone() {
            // SAFETY: the caller's promise.
            unsafe { self.scratch.add(offset).write_bytes(PAINT, RED_ZONE) };
        }
    }

    /// # Safety
    /// As for [`paint`](Self::paint).
    pub unsafe fn are_intact(&self) -> bool {
        self.offsets.clone().all(|offset| {
            // SAFETY: the caller's promise.
            let zone = unsafe { std::slice::from_raw_parts(self.scratch.add(offset), RED_ZONE) };
            zone.iter().all(|byte| *byte == PAINT)
        })
    }
}

#[cfg(all(test, debug_assertions))]
mod tests {
    use super::*;

    #[test]
    fn one_byte_too_far_is_noticed_and_a_write_between_the_zones_is_not() {
        let mut scratch = vec![0u8; 3 * RED_ZONE];
        let zones = RedZones { scratch: scratch.as_mut_ptr(), offsets: [0, 2 * RED_ZONE].into_iter() };
        // SAFETY: the zones and the writes lie in `scratch`.
        unsafe {
            zones.paint();
            zones.scratch.add(RED_ZONE).write_bytes(1, RED_ZONE);
            assert!(zones.are_intact());
            zones.scratch.add(2 * RED_ZONE).write(1);
            assert!(!zones.are_intact());
        }
    }
}
