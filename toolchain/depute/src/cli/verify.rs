use std::io::Write;
use std::path::PathBuf;

use depute_ir::Tensor;
use depute_lower::Mode;
use depute_runtime::artifact;
use serde_json::json;

use super::methods::MethodChoice;
use super::progress::Progress;
use super::routing::Routing;
use super::summary::counted;
use crate::explain::listing;
use crate::{Backends, Error, Result, tensor_file, verify};

#[derive(clap::Args)]
pub(super) struct Verify {
    /// A .pt2 archive. For an artifact with delegates, its checksums are checked and it is run once
    file: PathBuf,
    #[command(flatten)]
    method: MethodChoice,
    #[command(flatten)]
    routing: Routing,
    /// The inputs, by placeholder name [default: generated ones]
    #[arg(short, long, value_name = "IN")]
    input: Option<PathBuf>,
    /// Print the verdicts and each layer's signal-to-noise ratio as JSON
    #[arg(long)]
    json: bool,
}

impl Verify {
    pub fn run(&self, backends: &Backends, out: &mut dyn Write) -> Result<()> {
        let route = self.routing.resolve(backends)?;
        let progress = Progress::new();
        progress.stage(format!("verifying {}", self.file.display()));
        let (package, method) = self.method.load_checked(&self.file, |file| {
            if artifact::is_artifact(file.bytes()?) { Ok(artifact::check_weights(file)?) } else { Ok(()) }
        })?;
        let program = package.method(&method)?.clone();
        let (named, generated) = match &self.input {
            Some(path) => (tensor_file::read(path)?, Vec::new()),
            None => (Vec::new(), verify::generated_inputs(&program)?),
        };
        let inputs = match self.input {
            Some(_) => depute_runtime::arrange(&program, &tensor_file::borrow(&named)?)?,
            None => generated.iter().map(Tensor::as_ref).collect::<Result<_, _>>()?,
        };
        if !program.graph().delegates().is_empty() {
            backends.runtime().load(&program)?.session()?.run(&inputs)?;
            if self.json {
                return super::print_json(out, &json!({"delegates": []}));
            }
            return Ok(writeln!(
                out,
                "the artifact is intact and runs; verify its .pt2 to compare its delegates with the reference"
            )?);
        }
        let (planned, reports) = route.lower(&package, &method, Mode::DRY_RUN, &progress)?;
        let verdicts = verify::delegates(&planned, &reports, backends, &inputs)?;
        drop(progress);

        if self.json {
            super::print_json(out, &json!({"delegates": verdicts}))?;
        } else {
            verdicts.iter().try_for_each(|verdict| print_layers(verdict, out))?;
        }
        let wrong = verdicts.iter().filter_map(|verdict| {
            Some(format!("{} ({}): {}", verdict.delegate, verdict.backend, verdict.mismatch.as_ref()?))
        });
        let wrong: Vec<String> = wrong.collect();
        let unreached = verdicts.iter().filter(|verdict| verdict.calls == 0).count();
        if !wrong.is_empty() {
            return Err(Error::Check(listing("delegates differ from the reference kernels", wrong)));
        }
        if self.json {
            return Ok(());
        }
        writeln!(
            out,
            "{} compared with the reference kernels, with no mismatch",
            counted(verdicts.len() - unreached, "delegate")
        )?;
        if unreached > 0 {
            writeln!(out, "{} not reached by these inputs", counted(unreached, "delegate"))?;
        }
        Ok(())
    }
}

fn print_layers(verdict: &verify::Verdict, out: &mut dyn Write) -> std::io::Result<()> {
    if verdict.layers.is_empty() {
        return Ok(());
    }
    let ratio = |db: f64| if db == f64::INFINITY { "exact".to_owned() } else { format!("{db:.1} dB") };
    let promise = verdict.promised_db.map(|db| format!(", of at least {}", ratio(db))).unwrap_or_default();
    writeln!(out, "{} ({}), signal-to-noise ratio of each layer alone{promise}:", verdict.delegate, verdict.backend)?;
    for layer in &verdict.layers {
        let place = layer.module.as_deref().filter(|path| !path.is_empty()).unwrap_or(&layer.name);
        writeln!(out, "{:>10}  {place} ({})", ratio(layer.snr_db), layer.op)?;
    }
    writeln!(out, "{:>10}  all together", ratio(verdict.snr_db))
}
