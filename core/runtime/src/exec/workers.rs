//! A thread pool for loops that last microseconds.
//!
//! Each thread starts on its own share of the tasks and then takes from the end of the others'. The caller waits only
//! for tasks that have begun, so a thread that the system has put aside delays nobody.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::fork::Process;

/// How long an idle thread looks for work before it sleeps. It covers the gaps within one call of a model.
const PATIENCE: Duration = Duration::from_millis(2);

type Job<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// A session's threads, the calling one included.
pub struct Workers {
    count: usize,
    /// Not `Sync`, so only one thread starts jobs. It is borrowed for as long as one runs.
    pool: RefCell<Pool>,
}

/// The threads of one process.
struct Pool {
    process: Process,
    shared: Arc<PoolState>,
    threads: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct PoolState {
    job: AtomicPtr<()>,
    shares: Vec<Share>,
    finished: AtomicUsize,
    panicked: AtomicBool,
    stopping: AtomicBool,
}

/// The tasks `next..end` that nobody has begun, in one word.
#[derive(Default)]
#[repr(align(128))]
struct Share(AtomicU64);

impl Share {
    fn take(&self, from_front: bool) -> Option<usize> {
        let shrink = |word: u64| {
            (word as u32 != (word >> 32) as u32).then(|| if from_front { word + 1 } else { word - (1 << 32) })
        };
        let word = self.0.fetch_update(AcqRel, Acquire, shrink).ok()?;
        Some(if from_front { word as u32 } else { (word >> 32) as u32 - 1 } as usize)
    }
}

impl PoolState {
    /// Runs tasks until none is left to begin, and says whether there was any.
    fn work(&self, worker: usize) -> bool {
        let mut done = 0;
        for owner in (worker..self.shares.len()).chain(0..worker) {
            while let Some(task) = self.shares[owner].take(owner == worker) {
                // SAFETY: the pointer was stored before this task was published, and `for_each` keeps the job alive
                // until the task has been counted in `finished`.
                let job = unsafe { *self.job.load(Acquire).cast::<Job<'_>>() };
                if catch_unwind(AssertUnwindSafe(|| job(task, worker))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                done += 1;
            }
        }
        if done > 0 {
            self.finished.fetch_add(done, Release);
        }
        done > 0
    }

    fn serve(&self, worker: usize) {
        let mut idle_since = Instant::now();
        let mut spins = 0;
        while !self.stopping.load(Acquire) {
            if self.work(worker) {
                idle_since = Instant::now();
                spins = 0;
            } else if pause(&mut spins) && idle_since.elapsed() > PATIENCE {
                thread::park();
                idle_since = Instant::now();
            }
        }
    }
}

/// Waits a moment. Now and then it lets other threads run, and says so.
fn pause(spins: &mut u32) -> bool {
    *spins = (*spins + 1) % 512;
    if *spins == 0 {
        thread::yield_now()
    } else {
        std::hint::spin_loop()
    }
    *spins == 0
}

impl Workers {
    /// A pool of `count` threads. If the system refuses some of them, the others do their share.
    #[deprecated = "use the session's threads, which are `Context::workers`"]
    pub fn new(count: usize) -> Workers {
        Workers::start(count)
    }

    pub(crate) fn start(count: usize) -> Workers {
        let count = count.max(1);
        Workers { count, pool: RefCell::new(Pool::start(count)) }
    }

    /// The number of threads.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Calls `job(task, worker)` for each task below `tasks`. No two calls with the same `worker` overlap in time.
    ///
    /// A task that starts a job of its own does all of it in place, as worker 0.
    pub fn for_each(&self, tasks: usize, job: Job<'_>) {
        let Ok(mut pool) = self.pool.try_borrow_mut() else {
            return (0..tasks).for_each(|task| job(task, 0));
        };
        if !pool.process.is_current() {
            std::mem::replace(&mut *pool, Pool::start(self.count)).stop();
        }
        pool.for_each(tasks, job);
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.pool.get_mut().stop();
    }
}

impl Pool {
    fn start(count: usize) -> Pool {
        let process = Process::current();
        let shares = (0..count).map(|_| Share::default()).collect();
        let shared = Arc::new(PoolState { shares, ..PoolState::default() });
        let spawn = |worker: usize| {
            let shared = shared.clone();
            thread::Builder::new().name(format!("depute-{worker}")).spawn(move || shared.serve(worker)).ok()
        };
        Pool { process, threads: (1..count).map_while(spawn).collect(), shared }
    }

    fn for_each(&mut self, tasks: usize, job: Job<'_>) {
        if self.threads.is_empty() || tasks <= 1 || u32::try_from(tasks).is_err() {
            return (0..tasks).for_each(|task| job(task, 0));
        }
        let shared = &*self.shared;
        shared.finished.store(0, Relaxed);
        shared.job.store((&raw const job).cast_mut().cast(), Release);
        let boundary = |worker: usize| (tasks as u64 * worker as u64).div_ceil(shared.shares.len() as u64);
        for (worker, share) in shared.shares.iter().enumerate() {
            share.0.store(boundary(worker + 1) << 32 | boundary(worker), Release);
        }
        self.threads.iter().for_each(|handle| handle.thread().unpark());
        shared.work(0);
        let mut spins = 0;
        while shared.finished.load(Acquire) < tasks {
            pause(&mut spins);
        }
        assert!(!shared.panicked.swap(false, Relaxed), "a task panicked");
    }

    fn stop(&mut self) {
        if !self.process.is_current() {
            // The threads are not here to be joined, and their handles may come to stand for others.
            return std::mem::forget(std::mem::take(&mut self.threads));
        }
        self.shared.stopping.store(true, Release);
        for handle in self.threads.drain(..) {
            handle.thread().unpark();
            // Its tasks' panics were caught and reported already.
            let _ = handle.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_and_a_worker_runs_one_at_a_time() {
        let workers = Workers::start(3);
        let busy: Vec<AtomicBool> = (0..3).map(|_| AtomicBool::new(false)).collect();
        for tasks in (0..2000).map(|round| round % 23) {
            let runs: Vec<AtomicUsize> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
            workers.for_each(tasks, &|task, worker| {
                assert!(!busy[worker].swap(true, AcqRel));
                runs[task].fetch_add(1, Relaxed);
                busy[worker].store(false, Release);
            });
            assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
        }
    }

    #[test]
    fn a_task_may_start_a_job_of_its_own() {
        thread_local! {
            static WORKERS: Workers = Workers::start(2);
        }
        let outer = AtomicUsize::new(0);
        let inner = AtomicUsize::new(0);
        let has_nested = AtomicBool::new(false);
        WORKERS.with(|workers| {
            workers.for_each(8, &|_, worker| {
                if worker == 0 && !has_nested.load(Acquire) {
                    WORKERS.with(|same| same.for_each(100, &|_, _| _ = inner.fetch_add(1, Relaxed)));
                    has_nested.store(true, Release);
                }
                // The other thread holds back, so that tasks of the outer job are left when the inner one starts.
                while !has_nested.load(Acquire) {
                    thread::yield_now();
                }
                outer.fetch_add(1, Relaxed);
            });
        });
        assert_eq!(outer.into_inner(), 8);
        assert_eq!(inner.into_inner(), 100);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_leaves_the_pool_usable() {
        let workers = Workers::start(2);
        assert!(catch_unwind(AssertUnwindSafe(|| workers.for_each(8, &|task, _| assert_ne!(task, 7)))).is_err());
        let total = AtomicUsize::new(0);
        workers.for_each(8, &|task, _| _ = total.fetch_add(task, Relaxed));
        assert_eq!(total.into_inner(), 28);
    }
}
