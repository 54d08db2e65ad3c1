//! The whole `depute` command line, with `--to toy` added.

fn main() -> std::process::ExitCode {
    depute::cli::main(depute_example::backends())
}
