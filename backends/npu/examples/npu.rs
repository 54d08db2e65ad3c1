//! The whole `depute` command line, with `--to npu` added.

fn main() -> std::process::ExitCode {
    depute::cli::main(depute_npu::backends())
}
