//! The command line, which a plugin's own `main` can run with its backends added.

mod backends;
mod bench;
mod conformance;
mod decompose;
mod explain;
mod lower;
mod methods;
mod profile;
mod progress;
mod routing;
mod run;
mod shard;
mod show;
mod split;
mod summary;
mod verify;

use std::io::{ErrorKind, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::destination::is_stdout;
use crate::text_file::print_json;
use crate::{Backends, Error, Result};

/// Delegates and runs models that PyTorch exported.
///
/// FILE is a .pt2 archive or an artifact. Exit status: 0 done, 1 refused, 2 wrong usage.
#[derive(Parser)]
#[command(name = "depute", version)]
struct Cli {
    /// Load a backend from this shared library. It may be given more than once
    #[arg(long = "plugin", value_name = "LIBRARY", global = true)]
    plugins: Vec<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

impl Cli {
    /// `run` also needs the order in which its options came.
    fn parse_in_order(arguments: impl IntoIterator<Item = std::ffi::OsString>) -> Result<Cli, clap::Error> {
        let matches = Cli::command().try_get_matches_from(arguments)?;
        let mut cli = Cli::from_arg_matches(&matches)?;
        if let (Command::Run(command), Some((_, own))) = (&mut cli.command, matches.subcommand()) {
            command.note_order(own);
        }
        Ok(cli)
    }

    fn run(&self, backends: &Backends) -> Result<()> {
        // SAFETY: the user has named the library, and so answers for it.
        let add = |backends: Backends, library| unsafe { backends.with_plugin(library) };
        self.command.run(&self.plugins.iter().try_fold(backends.clone(), add)?)
    }
}

#[derive(Subcommand)]
enum Command {
    /// Delegate a model to backends and write an artifact
    Lower(lower::Lower),
    /// Run a model on inputs from safetensors files
    Run(run::Run),
    /// Time a model
    Bench(bench::Bench),
    /// Print a model's graph
    Show(show::Show),
    /// Say where each node would go, and why
    Explain(explain::Explain),
    /// Compare each delegate with the reference kernels
    Verify(verify::Verify),
    /// Write a model as a functional .pt2 archive in Core ATen
    Decompose(decompose::Decompose),
    /// Cut a model into consecutive pieces, and write it as a .pt2 archive
    Split(split::Split),
    /// Spread a model over a mesh of ranks, and write a .pt2 archive for each
    Shard(shard::Shard),
    /// Say which backends are built in and usable here, and why not
    Backends(backends::List),
    /// Check a backend on the conformance kit's samples
    Conformance(conformance::CheckBackend),
}

#[derive(clap::Args)]
struct Threads {
    /// How many threads delegates may use [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
}

impl Threads {
    fn count(&self) -> usize {
        self.threads.map_or_else(|| std::thread::available_parallelism().map_or(1, NonZeroUsize::get), usize::from)
    }
}

/// Runs the command that the process's arguments give. `DEPUTE_LOG=debug` shows more of what happens.
pub fn main(backends: Backends) -> ExitCode {
    ExitCode::from(run(&backends, std::env::args_os()))
}

/// Like [`main`], with the arguments given, the program's name first. It gives the exit status.
#[doc(hidden)]
pub fn run(backends: &Backends, arguments: impl IntoIterator<Item = std::ffi::OsString>) -> u8 {
    let cli = match Cli::parse_in_order(arguments) {
        Ok(cli) => cli,
        Err(error) => return error.print().map_or(1, |()| error.exit_code() as u8),
    };
    let mut logger = env_logger::Builder::from_env(env_logger::Env::new().filter_or("DEPUTE_LOG", "warn"));
    logger.format(|sink, record| match record.level() {
        log::Level::Warn => writeln!(sink, "warning: {}", record.args()),
        level => writeln!(sink, "{}: {}", level.as_str().to_lowercase(), record.args()),
    });
    // A host program may have installed a logger of its own.
    let _ = logger.try_init();

    std::panic::set_hook(Box::new(|panic| log::error!("internal error, please report it: {panic}")));
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| cli.run(backends)));
    match outcome {
        Ok(Ok(())) => 0,
        Ok(Err(Error::Io(error))) if error.kind() == ErrorKind::BrokenPipe => 0,
        Ok(Err(error)) => {
            // There is nowhere left to report a failure of stderr itself.
            let _ = writeln!(std::io::stderr(), "error: {error}");
            if matches!(error, Error::Usage(_)) { 2 } else { 1 }
        }
        Err(_) => 1,
    }
}

impl Command {
    /// The files that the user has named for it to write.
    fn outputs(&self) -> Vec<&PathBuf> {
        match self {
            Command::Lower(command) => vec![&command.output],
            Command::Run(command) => command.outputs.iter().chain(&command.save_state).collect(),
            Command::Bench(command) => command.trace.iter().collect(),
            Command::Explain(command) => {
                [&command.html, &command.save_plan, &command.save_regions].into_iter().flatten().collect()
            }
            Command::Decompose(command) => vec![&command.output],
            Command::Split(command) => vec![&command.output],
            Command::Backends(command) => command.measure.iter().collect(),
            Command::Show(_) | Command::Verify(_) | Command::Shard(_) | Command::Conformance(_) => Vec::new(),
        }
    }

    fn run(&self, backends: &Backends) -> Result<()> {
        // A summary would spoil a file that goes to stdout.
        let sink: Box<dyn Write> = if self.outputs().into_iter().any(|path| is_stdout(path)) {
            Box::new(std::io::stderr())
        } else {
            Box::new(std::io::stdout().lock())
        };
        let out = &mut std::io::BufWriter::new(sink);
        match self {
            Command::Lower(command) => command.run(backends, out)?,
            Command::Run(command) => command.run(backends, out)?,
            Command::Bench(command) => command.run(backends, out)?,
            Command::Show(command) => command.run(out)?,
            Command::Explain(command) => command.run(backends, out)?,
            Command::Verify(command) => command.run(backends, out)?,
            Command::Decompose(command) => command.run(out)?,
            Command::Split(command) => command.run(backends, out)?,
            Command::Shard(command) => command.run(out)?,
            Command::Backends(command) => command.run(backends, out)?,
            Command::Conformance(command) => command.run(backends, out)?,
        }
        Ok(out.flush()?)
    }
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|number: &f64| *number > 0.0 && number.is_finite())
        .ok_or("it must be a positive number")
}
