use std::io::Write;
use std::path::PathBuf;
use std::time::Instant;

use depute_ir::{Builder, DType, NodeId, Program, Tensor, TensorType, args};
use depute_lower::DeviceProfile;
use depute_partitioners::CapabilityPartitioner;

use super::Threads;
use super::progress::Progress;
use crate::pending_file::PendingFile;
use crate::{Backends, Result};

#[derive(clap::Args)]
pub(super) struct List {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also measure this machine's CPU, and write its profile for `--to auto:profile=OUT`
    #[arg(long, value_name = "OUT")]
    pub measure: Option<PathBuf>,
    #[command(flatten)]
    threads: Threads,
}

#[derive(serde::Serialize)]
struct BackendRow<'a> {
    name: &'a str,
    usable: bool,
    /// What it runs on, or why it cannot run.
    detail: String,
}

impl List {
    pub fn run(&self, backends: &Backends, out: &mut dyn Write) -> Result<()> {
        if let Some(path) = &self.measure {
            let progress = Progress::new();
            progress.stage("measuring the CPU".into());
            let profile = measure(backends, self.threads.count())?;
            PendingFile::write(path, |sink| super::print_json(sink, &profile))?.commit()?;
        }
        let row = |name| match backends.probe(name) {
            Ok(detail) => BackendRow { name, usable: true, detail },
            Err(cause) => BackendRow { name, usable: false, detail: cause.to_string() },
        };
        let rows: Vec<BackendRow<'_>> = backends.names().map(row).collect();
        if self.json {
            return super::print_json(out, &rows);
        }
        let width = rows.iter().map(|row| row.name.len()).max().unwrap_or(0);
        for BackendRow { name, usable, detail } in rows {
            let state = if usable { "usable" } else { "lowers, but cannot run here" };
            writeln!(out, "{name:width$}  {state}{}{detail}", if detail.is_empty() { "" } else { ": " })?;
        }
        Ok(())
    }
}

type SelfTest<'a> = &'a dyn Fn(&mut Builder, NodeId) -> depute_ir::Result<NodeId>;

/// Each figure comes from a small program that nothing else limits.
fn measure(backends: &Backends, threads: usize) -> Result<DeviceProfile> {
    let ones = |shape: &[usize]| {
        Tensor::filled(DType::F32, shape, |mut tensor| {
            tensor.as_mut_slice().fill(1.0f32 / 1024.0);
            Ok(())
        })
    };
    let seconds = |shape: [usize; 2], steps: usize, step: SelfTest<'_>| {
        let mut builder = Builder::new();
        let x = builder.input("x", TensorType::new(DType::F32, shape));
        let result = (0..steps).try_fold(x, |x, _| step(&mut builder, x))?;
        let program = crate::to_backend(
            &Program::new(builder.finish(vec![result]))?,
            &CapabilityPartitioner::new(backends.get("cpu")?),
        )?
        .program;
        let mut session = backends.runtime().load(&program)?.session_with_threads(threads)?;
        let input = ones(&shape)?;
        let inputs = [input.as_ref()?];
        let mut times = Vec::new();
        for _ in 0..21 {
            let start = Instant::now();
            session.run(&inputs)?;
            times.push(start.elapsed().as_secs_f64() / steps as f64);
        }
        Ok::<_, crate::Error>(*times.select_nth_unstable_by(10, f64::total_cmp).1)
    };
    let linear = |builder: &mut Builder, x: NodeId, width: usize| {
        let weight = builder.constant("weight", ones(&[width, width])?);
        builder.call("aten.linear", args![x, weight])
    };
    let norm: SelfTest<'_> = &|builder, x| builder.call("aten.rms_norm", args![x, [256]]);
    let three_small_kernels: SelfTest<'_> = &|builder, x| {
        let product = linear(builder, x, 16)?;
        let normalized = builder.call("aten.softmax.int", args![x, 1])?;
        let turned = builder.call("aten.permute", args![product, [1, 0]])?;
        let turned = builder.call("aten.view", args![turned, [4, 16]])?;
        builder.call("aten.add.Tensor", args![turned, normalized])
    };
    let linear: SelfTest<'_> = &|builder, x| linear(builder, x, 1024);
    let rounded = |figure: f64| (figure * 100.0).round() / 100.0;
    let gflops = 2.0 * 128.0 * 1024.0 * 1024.0 / seconds([128, 1024], 4, linear)?;
    let memory_gbps = 4.0 * 1024.0 * 1024.0 / seconds([1, 1024], 96, linear)?;
    let mut profile = DeviceProfile::new(
        "cpu",
        rounded(gflops / 1e9),
        rounded(memory_gbps / 1e9),
        rounded(seconds([4, 16], 1000, three_small_kernels)? / 3.0 * 1e6),
    );
    // Not measured: a vector holds four times as many 8-bit integers as f32.
    profile.int8_gops = Some(4.0 * profile.gflops);
    profile.cache_gbps = Some(rounded(2.0 * 4.0 * 512.0 * 256.0 / seconds([512, 256], 20, norm)? / 1e9));
    profile.source = format!(
        "measured by `depute backends` with {} on {}",
        backends.probe("cpu")?,
        super::summary::counted(threads, "thread")
    );
    Ok(profile)
}
