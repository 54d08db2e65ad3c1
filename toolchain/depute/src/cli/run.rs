use std::io::Write;
use std::path::PathBuf;

use depute_ir::TensorRef;

use super::Threads;
use super::progress::Progress;
use crate::error::about;
use crate::pending_file::PendingFile;
use crate::{Backends, Error, Result, tensor_file};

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
    #[command(flatten)]
    threads: Threads,
}

impl Run {
    pub fn run(&self, backends: &Backends, out: &mut dyn Write) -> Result<()> {
        if !self.outputs.is_empty() && self.outputs.len() != self.inputs.len() {
            return Err(Error::Usage(format!(
                "each -i needs its -o, but there are {} and {}",
                self.inputs.len(),
                self.outputs.len()
            )));
        }
        if let Some(path) = self.outputs.iter().find(|path| path.extension().is_some_and(|ending| ending == "npz")) {
            log::warn!("{} will be a safetensors file, whatever its name", path.display());
        }
        let progress = Progress::new();
        progress.stage(format!("loading {}", self.file.display()));
        let program = crate::load(&self.file)?;
        let mut session = backends.runtime().load(&program)?.session_with_threads(self.threads.count())?;
        let names: Vec<String> = program.output_positions().iter().map(usize::to_string).collect();
        let mut pending = Vec::new();
        let mut previews = String::new();
        for (call, input) in self.inputs.iter().enumerate() {
            progress.stage(format!("running {}", input.display()));
            let named = tensor_file::read(input)?;
            let inputs = about(input, || Ok(depute_runtime::arrange(&program, &tensor_file::borrow(&named)?)?))?;
            let results = session
                .run(&inputs)
                .map_err(|cause| Error::File { path: input.clone(), cause: Box::new(cause.into()) })?;
            let results: Vec<_> = names.iter().map(String::as_str).zip(results.iter()).collect();
            match self.outputs.get(call) {
                Some(path) => pending.push(PendingFile::write(path, |sink| tensor_file::encode(sink, &results))?),
                None => previews.extend(results.iter().map(|(name, tensor)| format!("{name}: {}\n", preview(tensor)))),
            }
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
