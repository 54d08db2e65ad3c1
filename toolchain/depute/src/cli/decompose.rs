use std::io::Write;
use std::path::PathBuf;

use depute_ir::Program;

use super::progress::Progress;
use super::summary::counted;
use crate::Result;

#[derive(clap::Args)]
pub(super) struct Decompose {
    /// A .pt2 archive, or an artifact with no delegates
    file: PathBuf,
    /// Where the new .pt2 archive goes
    #[arg(short, long, value_name = "OUT")]
    pub output: PathBuf,
}

impl Decompose {
    pub fn run(&self, out: &mut dyn Write) -> Result<()> {
        let progress = Progress::new();
        progress.stage(format!("decomposing {}", self.file.display()));
        let program = crate::load(&self.file)?;
        let core = depute_ir::passes::to_core_aten(&program)?;
        progress.stage(format!("writing {}", self.output.display()));
        crate::save_pt2(&core, &self.output)?;
        drop(progress);

        let before = op_names(&program);
        let after = op_names(&core);
        writeln!(out, "wrote {}: {}, from {}", self.output.display(), counted(after.len(), "call"), before.len())?;
        let outside: std::collections::BTreeSet<&str> = after.into_iter().flatten().collect();
        if !outside.is_empty() {
            writeln!(out, "kept outside Core ATen: {}", Vec::from_iter(outside).join(", "))?;
        }
        Ok(())
    }
}

/// For each call, its op's name unless that is in Core ATen, is control flow or is an assertion.
fn op_names(program: &Program) -> Vec<Option<&str>> {
    let mut names = Vec::new();
    program.graph().walk(&mut |node| {
        let is_expected = |op: &depute_ir::Op| op.is_core() || op.control().is_some() || node.val.tensors().is_empty();
        names.extend(node.op().map(|op| (!is_expected(op)).then(|| op.name())));
    });
    names
}
