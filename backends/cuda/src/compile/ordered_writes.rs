//! Writes at indices. Those to one place happen in PyTorch's order and without atomics, since one thread makes them.

use depute_ir::{Dim, Layout, Result};

use super::kernel::{KernelText, code};
use super::{CudaPlanner, SymbolicTensor, sorting};

/// Up to this many writes, a thread makes all those of its lane.
const MOST_SERIAL: i64 = 128;

/// `count` writes in each lane. Two lanes never write to one place.
pub struct OrderedWrites<'a> {
    pub lanes: &'a [Dim],
    pub count: Dim,
}

impl OrderedWrites<'_> {
    /// `write` adds the code of the write `at`, for a lane's position and its number. That code may `continue`.
    ///
    /// Many writes are first sorted by `places`, which broadcasts to the lanes' shape and then the count. Its values
    /// are equal where writes meet.
    pub fn launch(
        &self,
        planner: &mut CudaPlanner<'_>,
        places: impl FnOnce(&mut CudaPlanner<'_>) -> SymbolicTensor,
        write: impl Fn(&CudaPlanner<'_>, &mut KernelText, &[String], &str),
    ) -> Result<()> {
        let are_few = self.count.less_than(MOST_SERIAL + 1);
        planner.when(&are_few, |planner| {
            let (mut kernel, lane) = KernelText::over(self.lanes);
            code!(kernel, "for (I at = 0; at < {}; ++at) {{", kernel.size(&self.count));
            write(planner, &mut kernel, &lane, "thread");
            code!(kernel, "}}");
            planner.launch_over(kernel, self.lanes);
            Ok(())
        })?;
        planner.when(&(Dim::from(1) - are_few), |planner| {
            let count = std::slice::from_ref(&self.count);
            let places = places(planner);
            let [places, order] =
                sorting::sorted(planner, &places)?.map(|own| own.broadcast_to(&[self.lanes, count].concat()));
            let threads = [count, self.lanes].concat();
            let (mut kernel, mut lane) = KernelText::over(&threads);
            let first = lane.remove(0);
            let next = [&lane[..], &["next".to_owned()]].concat();
            kernel.function("place", "(I next)", |kernel| kernel.load(&places, &next));
            code!(kernel, "if ({first} > 0 && place({first} - 1) == place({first})) return;");
            let number = kernel.offset(&Layout::contiguous(self.lanes), &lane);
            let number = kernel.bind("I", &number);
            let count = kernel.size(&self.count);
            code!(kernel, "for (I next = {first}; next < {count} && place(next) == place({first}); ++next) {{");
            code!(kernel, "const I at = {};", kernel.load(&order, &next));
            write(planner, &mut kernel, &lane, &number);
            code!(kernel, "}}");
            planner.launch_over(kernel, &threads);
            Ok(())
        })
    }
}
