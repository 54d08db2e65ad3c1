//! Memory planning from liveness, for the runtime and for backends.

use depute_ir::share_slots;

/// A value that needs memory from the step that writes it to the last step that reads it.
#[derive(Clone, Copy, Debug)]
pub struct Lifetime {
    /// Its size.
    pub bytes: usize,
    /// The step that first writes it.
    pub first: usize,
    /// The last step that touches it.
    pub last: usize,
}

/// Blocks of memory, each shared by values that are never live together.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Slots {
    /// The slot of each value.
    pub of_value: Vec<usize>,
    /// The size of each slot.
    pub bytes: Vec<usize>,
}

impl Slots {
    /// Gives each value the free slot that fits it best.
    pub fn plan(values: &[Lifetime]) -> Slots {
        let (of_value, bytes) =
            share_slots(values.iter().map(|value| (value.bytes, value.first..=value.last)).collect());
        Slots { of_value, bytes }
    }
}

/// One block of memory, in which values that are never live together share places.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Arena {
    /// Where each value starts.
    pub offsets: Vec<usize>,
    /// The room that each value has from there, which is at least its size.
    pub rooms: Vec<usize>,
    /// The size of the whole.
    pub bytes: usize,
}

impl Arena {
    /// Places each value at a multiple of `alignment`, in n log n time. An output of a step never shares memory with
    /// one of that step's inputs.
    pub fn plan(values: &[Lifetime], alignment: usize) -> Arena {
        let slots = Slots::plan(values);
        let mut starts = Vec::new();
        let mut bytes = 0usize;
        for size in &slots.bytes {
            starts.push(bytes);
            bytes = bytes.saturating_add(size.next_multiple_of(alignment.max(1)));
        }
        let offsets = slots.of_value.iter().map(|slot| starts[*slot]).collect();
        let rooms = slots.of_value.iter().map(|slot| slots.bytes[*slot]).collect();
        Arena { offsets, rooms, bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_arena_is_aligned_and_reuses_what_is_dead() {
        let chain = [100, 30, 70].into_iter().zip(0..).map(|(bytes, first)| Lifetime { bytes, first, last: first + 1 });
        let arena = Arena::plan(&chain.collect::<Vec<_>>(), 64);
        assert_eq!((arena.offsets, arena.bytes), (vec![0, 128, 0], 192));
    }

    #[test]
    fn a_chain_needs_two_slots_and_live_values_never_share() {
        let chain: Vec<_> =
            (0..100).map(|step| Lifetime { bytes: 10 + step % 7, first: step, last: step + 1 }).collect();
        assert_eq!(Slots::plan(&chain).bytes, [16, 16]);

        let values: Vec<_> =
            (0..300).map(|n| Lifetime { bytes: n * 37 % 50, first: n / 2, last: n / 2 + n * 13 % 9 }).collect();
        let slots = Slots::plan(&values);
        for (a, early) in values.iter().enumerate() {
            assert!(slots.bytes[slots.of_value[a]] >= early.bytes);
            for (b, late) in values.iter().enumerate().skip(a + 1) {
                assert!(slots.of_value[a] != slots.of_value[b] || early.last < late.first);
            }
        }
    }
}
