use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use depute::ir::{Buffer, DType, TensorRef};
use depute_tests::{cases, lower, session};

struct Counting;

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
    static FREED: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: it only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        FREED.set(FREED.get() + layout.size());
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Also gives the bytes that this thread allocated meanwhile.
pub fn counting<T>(work: impl FnOnce() -> T) -> (T, usize) {
    let before = ALLOCATED.get();
    (work(), ALLOCATED.get() - before)
}

#[test]
fn a_hundred_thousand_calls_with_changing_sizes_do_not_grow_memory() {
    let text = "size n [1, 64]  size m [1, 64]  %x = input : f32[n, m]  %t = aten.t.default(%x)
        %y = aten.mm.default(%x, %t)  %s = aten.sin.default(%y)  %z = aten.sum.default(%s)  return (%z)";
    let mut session = session(&lower(&text.parse().unwrap(), &["cpu:except_op=sum"]));
    let zeros = Buffer::zeroed(4096).unwrap();
    let mut held_after = |rounds: usize| {
        for (rows, columns) in (0..rounds * 1000).map(|call| (1 + call % 25, 1 + call / 25 % 40)) {
            session
                .run(&[TensorRef { dtype: DType::F32, shape: &[rows, columns], bytes: &zeros[..4 * rows * columns] }])
                .unwrap();
        }
        ALLOCATED.get().wrapping_sub(FREED.get())
    };
    assert_eq!(held_after(1), held_after(100));
}

#[test]
fn a_repeated_call_allocates_nothing() {
    for (case, targets) in
        cases().iter().flat_map(|case| [&[][..], &["cpu"], &["cpu:except_op=aten.sin"]].map(|targets| (case, targets)))
    {
        let program = lower(&case.program(), targets);
        let mut session = session(&program);
        let calls = case.inputs(&program);
        let inputs: Vec<_> = calls[0].iter().map(|input| input.as_ref().unwrap()).collect();
        let mut call = || counting(|| session.run(&inputs).unwrap().iter().len()).1;
        call();
        assert_eq!(call(), 0, "{} with {targets:?}", case.name);
    }
}
