//! Where a plugin puts its answers.

use depute_ir::Compiled;

use super::graph::LentGraph;

/// What a `DeputeTags` is. Its numbers have not been checked.
#[derive(Default)]
pub struct Claims {
    /// Each with whether it is alone.
    pub groups: Vec<(Vec<u32>, bool)>,
    pub refusals: Vec<(u32, String)>,
}

/// What a `DeputeOutput` is.
pub struct Output<'a> {
    pub source: &'a LentGraph<'a>,
    pub compiled: Compiled,
}
