//! The conditions on the inputs' sizes that an export relied on.

use depute_ir::{Dim, Guard};

use super::expression::evaluate;
use super::scope::{Binding, Reader, Scope};
use super::symbols::enforced_bounds;
use crate::schema::{ExportedProgram, InputSpec};

/// To be called once the inputs are known, and before any size that depends on data is.
pub(super) fn read(exported: &ExportedProgram, reader: &Reader<'_>, scope: &Scope<'_>) -> Vec<Guard> {
    let mut guards = Vec::new();
    for (key, range) in exported.range_constraints.iter().filter(|(key, _)| reader.symbols.get(key).is_none()) {
        let Some(size) = evaluate(key, &mut |name| reader.symbols.get(name)).and_then(|size| size.as_dim().cloned())
        else {
            continue;
        };
        let (min, max) = enforced_bounds(range, true);
        let subject = name_of(&size, reader).unwrap_or(key.clone());
        guards.extend(min.map(|min| Guard::new(Dim::from(min).less_than(&size + 1), format!("{subject} >= {min}"))));
        guards.extend(max.map(|max| Guard::new(size.less_than(max + 1), format!("{subject} <= {max}"))));
    }
    // Strides and offsets are ours to choose, so conditions on them do not apply.
    for code in
        exported.guards_code.iter().filter(|code| !code.contains(".stride()") && !code.contains(".storage_offset()"))
    {
        let mut rule = code.clone();
        let condition = evaluate(code, &mut |reference| {
            let (size, name) = resolve(reference, exported, reader, scope)?;
            rule = rule.replace(reference, &name);
            Some(size)
        });
        match condition.as_ref().and_then(|condition| condition.as_dim()) {
            Some(condition) => guards.push(Guard::new(condition.clone(), rule)),
            None => log::warn!("this condition of the export will not be checked: {code}"),
        }
    }
    guards.retain(|guard| guard.condition != 1);
    guards
}

/// `x.size(0)` for a size that is a dim of an input.
fn name_of(size: &Dim, reader: &Reader<'_>) -> Option<String> {
    reader.graph.nodes().find_map(|node| {
        let axis = node.tensor()?.shape.iter().position(|own| own == size)?;
        Some(format!("{}.size({axis})", node.name))
    })
}

/// The value and a readable name of a reference such as `L['args'][0].size()[1]`.
fn resolve(
    reference: &str,
    exported: &ExportedProgram,
    reader: &Reader<'_>,
    scope: &Scope<'_>,
) -> Option<(Dim, String)> {
    let (path, axis) = match reference.split_once(".size()[") {
        Some((path, axis)) => (path, Some(axis.strip_suffix(']')?.parse::<usize>().ok()?)),
        None => (reference, None),
    };
    // A placeholder is named after its path: `L['args'][0]['left']` is `args_0_left`.
    let steps: Vec<&str> =
        path.strip_prefix('L')?.split(['[', ']', '\'', '.']).filter(|step| !step.is_empty()).collect();
    let joined = steps.join("_").to_lowercase().replace(|character: char| !character.is_alphanumeric(), "_");
    let mut arguments = exported.graph_module.signature.input_specs.iter().filter_map(|spec| match spec {
        InputSpec::UserInput { arg } => Some(arg.name()),
        InputSpec::ConstantInput { .. } => Some(None),
        _ => None,
    });
    let name = match steps[..] {
        ["flat_args", position] => arguments.nth(position.parse().ok()?)??,
        _ => arguments.flatten().find(|name| *name == joined || joined.strip_prefix("kwargs_") == Some(name))?,
    };
    match (scope.get(name).ok()?, axis) {
        (Binding::Tensor(id), Some(axis)) => {
            Some((reader.graph.node(*id).tensor()?.shape.get(axis)?.clone(), format!("{name}.size({axis})")))
        }
        (Binding::Exact(number), None) => Some((number.as_dim()?.clone(), name.to_owned())),
        _ => None,
    }
}
