//! The one rule by which values share memory, in every planner.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::ops::RangeInclusive;

/// Takes each value's size and the steps in which it is live. Gives each value's slot, and each slot's size.
///
/// A value gets the free slot that fits it best, and among equals the one last used, which is likely cached.
pub fn share_slots(values: Vec<(usize, RangeInclusive<usize>)>) -> (Vec<usize>, Vec<usize>) {
    let mut order: Vec<usize> = (0..values.len()).collect();
    order.sort_by_key(|&value| values[value].1.start());
    let mut slots = vec![0; values.len()];
    let mut sizes: Vec<usize> = Vec::new();
    let mut free = BTreeMap::new();
    let mut live = BinaryHeap::new();
    for value in order {
        let (bytes, steps) = &values[value];
        while let Some(&Reverse((end, slot))) = live.peek().filter(|Reverse((end, _))| end < steps.start()) {
            free.insert((sizes[slot], Reverse(end), slot), slot);
            live.pop();
        }
        let fitting = free.range((*bytes, Reverse(usize::MAX), 0)..).next();
        let chosen = fitting.or(free.last_key_value()).map(|(key, _)| *key);
        let slot = chosen.and_then(|key| free.remove(&key)).unwrap_or_else(|| {
            sizes.push(0);
            sizes.len() - 1
        });
        sizes[slot] = sizes[slot].max(*bytes);
        slots[value] = slot;
        live.push(Reverse((*steps.end(), slot)));
    }
    (slots, sizes)
}
