use std::io::Write;
use std::path::PathBuf;

use depute_ir::TensorRef;

use super::Threads;
use super::methods::default_of;
use super::progress::Progress;
use crate::error::about;
use crate::pending_file::PendingFile;
use crate::{Backends, Error, Package, Result, tensor_file};

/// How many values of each output are printed.
const PREVIEW: usize = 10;

#[derive(clap::Args)]
pub(super) struct Run {
    /// An artifact, or a .pt2 archive to run on the reference kernels
    file: PathBuf,
    /// The inputs of one call, by placeholder name. Calls run in order in one session, so state carries over
    #[arg(short, long = "input", value_name = "IN", required = true)]
    inputs: Vec<PathBuf>,
    /// Where that call's outputs go, named "0", "1", ... Without any, the outputs are printed
    #[arg(short, long = "output", value_name = "OUT")]
    pub outputs: Vec<PathBuf>,
    /// The method for the calls that follow [default: `forward`, or else the first]
    #[arg(long = "method", value_name = "NAME")]
    methods: Vec<String>,
    /// Start from the state that `--save-state` wrote
    #[arg(long, value_name = "IN")]
    restore_state: Option<PathBuf>,
    /// Write the state after the last call, as a safetensors file
    #[arg(long, value_name = "OUT")]
    pub save_state: Option<PathBuf>,
    /// Where the stream of random ops starts. It is not PyTorch's stream
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    threads: Threads,
    /// For each call, how many of `methods` came before it.
    #[arg(skip)]
    methods_before: Vec<usize>,
}

impl Run {
    pub fn note_order(&mut self, matches: &clap::ArgMatches) {
        let positions = |option| matches.indices_of(option).into_iter().flatten();
        let count_before = |input| positions("methods").filter(|method| *method < input).count();
        self.methods_before = positions("inputs").map(count_before).collect();
    }

    /// The method of each call.
    fn methods<'a>(&'a self, package: &'a Package) -> Result<Vec<&'a str>> {
        about(&self.file, || Ok(self.methods.iter().try_for_each(|name| package.method(name).map(drop))?))?;
        let default = self.methods_before.contains(&0).then(|| default_of(package));
        let latest = |count: &usize| self.methods[..*count].last().map(String::as_str).or(default);
        Ok(self.methods_before.iter().filter_map(latest).collect())
    }

    pub fn run(&self, backends: &Backends, out: &mut dyn Write) -> Result<()> {
        if !self.outputs.is_empty() && self.outputs.len() != self.inputs.len() {
            return Err(Error::Usage(format!(
                "each -i needs its -o, but there are {} and {}",
                self.inputs.len(),
                self.outputs.len()
            )));
        }
        if let Some(unused) = (1..=self.methods.len()).find(|count| !self.methods_before.contains(count)) {
            let name = &self.methods[unused - 1];
            return Err(Error::Usage(format!("`--method {name}` holds for the calls after it, but no -i follows it")));
        }
        if let Some(path) = self.outputs.iter().find(|path| path.extension().is_some_and(|ending| ending == "npz")) {
            log::warn!("{} will be a safetensors file, whatever its name", path.display());
        }
        let progress = Progress::new();
        progress.stage(format!("loading {}", self.file.display()));
        let package = crate::load_package(&self.file)?;
        let methods = self.methods(&package)?;
        let mut session = backends.runtime().load_package(&package)?.session_with_threads(self.threads.count())?;
        session.set_seed(self.seed);
        if let Some(path) = &self.restore_state {
            crate::restore_state(&mut session, path)?;
        }
        let mut pending = Vec::new();
        let mut previews = String::new();
        for (call, (input, method)) in self.inputs.iter().zip(methods).enumerate() {
            let program = package.method(method)?;
            let names: Vec<String> = program.output_positions().iter().map(usize::to_string).collect();
            progress.stage(format!("running {}", input.display()));
            let named = tensor_file::read(input)?;
            let inputs = about(input, || Ok(depute_runtime::arrange(program, &tensor_file::borrow(&named)?)?))?;
            let results = session
                .run_method(method, &inputs)
                .map_err(|cause| Error::File { path: input.clone(), cause: Box::new(cause.into()) })?;
            let results: Vec<_> = names.iter().map(String::as_str).zip(results.iter()).collect();
            match self.outputs.get(call) {
                Some(path) => pending.push(PendingFile::write(path, |sink| tensor_file::encode(sink, &results))?),
                None => previews.extend(results.iter().map(|(name, tensor)| format!("{name}: {}\n", preview(tensor)))),
            }
        }
        if let Some(path) = &self.save_state {
            let state = session.state()?;
            pending.push(PendingFile::write(path, |sink| tensor_file::encode(sink, &state))?);
        }
        drop(progress);
        pending.into_iter().try_for_each(PendingFile::commit)?;
        Ok(out.write_all(previews.as_bytes())?)
    }
}

fn preview(tensor: &TensorRef<'_>) -> String {
    let value = |index| {
        if tensor.dtype.is_float() {
            format!("{:.4}", tensor.get::<f64>(index))
        } else {
            tensor.get::<i64>(index).to_string()
        }
    };
    let values: Vec<String> = (0..tensor.numel().min(PREVIEW)).map(value).collect();
    format!(
        "{}{:?} {}{}",
        tensor.dtype,
        tensor.shape,
        values.join(" "),
        if tensor.numel() > PREVIEW { " ..." } else { "" }
    )
}
