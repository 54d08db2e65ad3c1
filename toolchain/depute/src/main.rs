//! The `depute` command.

fn main() -> std::process::ExitCode {
    depute::cli::main(depute::Backends::default())
}
