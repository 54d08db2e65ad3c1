use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::methods::MethodChoice;
use super::progress::Progress;
use super::summary::counted;
use super::{Threads, profile};
use crate::{Backends, Result, tensor_file};

const WARM_UP: Duration = Duration::from_millis(150);
const MEASURING: Duration = Duration::from_millis(850);
const FEWEST_RUNS: usize = 5;
const MOST_RUNS: usize = 1_000_000;

#[derive(clap::Args)]
pub(super) struct Bench {
    /// An artifact, or a .pt2 archive to run on the reference kernels
    file: PathBuf,
    #[command(flatten)]
    method: MethodChoice,
    /// The inputs, by placeholder name
    #[arg(short, long, value_name = "IN")]
    input: PathBuf,
    #[command(flatten)]
    threads: Threads,
    /// Also give the time of each delegate and of each module of the model
    #[arg(long)]
    profile: bool,
    /// Write one profiled call as a Chrome trace
    #[arg(long, value_name = "OUT")]
    pub trace: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(serde::Serialize)]
struct Timing {
    median_ms: f64,
    min_ms: f64,
    max_ms: f64,
    runs: usize,
    threads: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    profile: Option<profile::ProfileSummary>,
}

impl Bench {
    pub fn run(&self, backends: &Backends, out: &mut dyn Write) -> Result<()> {
        let progress = Progress::new();
        let threads = self.threads.count();
        progress.stage(format!("timing {}", self.file.display()));
        let (package, method) = self.method.load(&self.file)?;
        let mut session = backends.runtime().load(package.method(&method)?)?.session_with_threads(threads)?;
        let named = tensor_file::read(&self.input)?;
        let inputs = depute_runtime::arrange(session.module().program(), &tensor_file::borrow(&named)?)?;
        let mut repeat = |duration: Duration, fewest: usize| {
            let begin = Instant::now();
            let mut times = Vec::new();
            while times.len() < fewest || begin.elapsed() < duration && times.len() < MOST_RUNS {
                // Every run is the same call: a model that counts its steps would otherwise run out of cache.
                session.reset()?;
                let start = Instant::now();
                session.run(&inputs)?;
                times.push(start.elapsed().as_secs_f64() * 1e3);
            }
            Ok::<_, crate::Error>(times)
        };
        repeat(WARM_UP, 2)?;
        let mut times = repeat(MEASURING, FEWEST_RUNS)?;
        let mut events = Vec::new();
        if self.profile || self.trace.is_some() {
            session.reset()?;
            session.start_profile();
            session.run(&inputs)?;
            events = session.finish_profile();
        }
        self.trace.iter().try_for_each(|path| profile::write_trace(path, &events))?;
        drop(progress);

        times.sort_by(f64::total_cmp);
        let runs = times.len();
        let profile = self.profile.then(|| profile::ProfileSummary::of(&events));
        let timing =
            Timing { median_ms: times[runs / 2], min_ms: times[0], max_ms: times[runs - 1], runs, threads, profile };
        if self.json {
            return super::print_json(out, &timing);
        }
        let Timing { median_ms, min_ms, max_ms, .. } = timing;
        writeln!(
            out,
            "{median_ms:.3} ms median ({min_ms:.3} to {max_ms:.3}) over {runs} runs on {}",
            counted(threads, "thread")
        )?;
        Ok(timing.profile.iter().try_for_each(|summary| summary.print(out))?)
    }
}
