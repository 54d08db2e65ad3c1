//! Names of ops and modules as users type them.

use std::collections::BTreeSet;

use depute_ir::{Origin, Program};
use wildmatch::WildMatch;

use crate::near::near_names;

/// An op, or all the overloads of one.
#[derive(Clone, Debug)]
pub(crate) struct OpName {
    pub typed: String,
    full: String,
}

impl OpName {
    /// Takes `sin`, `aten.sin`, `aten::sin` and `torch.ops.aten.sin.default`. In-place ops are functional by now.
    pub fn new(typed: &str) -> OpName {
        let name = typed.trim().replace("::", ".");
        let mut parts: Vec<&str> = name.strip_prefix("torch.ops.").unwrap_or(&name).split('.').collect();
        if parts.len() == 1
            || parts.len() == 2 && depute_ir::Op::find(&name).is_some() && !["aten", "higher_order"].contains(&parts[0])
        {
            parts.insert(0, "aten");
        }
        if parts[0] == "aten" && !parts[1].ends_with("__") {
            parts[1] = parts[1].trim_end_matches('_');
        }
        OpName { typed: typed.trim().to_owned(), full: parts.join(".") }
    }

    pub fn matches(&self, op: &str) -> bool {
        op.strip_prefix(&self.full).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    }
}

/// A module and everything in it. `*` stands for any text.
#[derive(Clone, Debug)]
pub(crate) struct ModulePath {
    pub typed: String,
    pattern: WildMatch,
}

impl ModulePath {
    pub fn new(typed: &str) -> ModulePath {
        ModulePath { typed: typed.trim().to_owned(), pattern: WildMatch::new(typed.trim()) }
    }

    pub fn covers(&self, origin: &Origin) -> bool {
        // A container such as a `ModuleList` is never called, so it shows only as a prefix of its children's paths.
        origin.module_stack.iter().any(|frame| {
            let ends = frame.path.match_indices('.').map(|(at, _)| at).chain([frame.path.len()]);
            ends.into_iter().any(|end| self.pattern.matches(&frame.path[..end]))
        })
    }
}

/// The op and origin of every call in a program.
pub(crate) struct Origins<'a> {
    pub offered: Vec<(&'a str, Option<&'a Origin>)>,
    delegated: Vec<(&'a str, Option<&'a Origin>)>,
}

impl<'a> Origins<'a> {
    pub fn of(program: &'a Program) -> Self {
        let mut offered = Vec::new();
        program
            .graph()
            .walk(&mut |node| offered.extend(node.op().map(|op| (op.name(), node.node().origin.as_deref()))));
        let ops = program.graph().delegates().into_iter().flat_map(|delegate| &delegate.ops);
        Origins { offered, delegated: ops.map(|op| (&*op.target, op.origin.as_deref())).collect() }
    }
}

/// A warning if `matches` holds for nothing that is still on offer.
pub(crate) fn unmatched<'a>(
    key: &str,
    typed: &str,
    origins: &Origins<'a>,
    known: &BTreeSet<&str>,
    mut matches: impl FnMut(&'a str, Option<&'a Origin>) -> bool,
) -> Option<String> {
    let mut any = |calls: &[(&'a str, Option<&'a Origin>)]| calls.iter().any(|(op, origin)| matches(op, *origin));
    if any(&origins.offered) {
        return None;
    }
    Some(match near_names(typed, known.iter().copied()) {
        _ if any(&origins.delegated) => format!("{key}={typed} matches nothing that is not delegated already"),
        near if near.is_empty() => format!("{key}={typed} matches nothing"),
        near => format!("{key}={typed} matches nothing; did you mean {}?", near.join(" or ")),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ops_go_by_any_usual_spelling() {
        for typed in ["add", " aten.add ", "aten::add", "add_", "add.Tensor", "torch.ops.aten.add_.Tensor"] {
            assert!(OpName::new(typed).matches("aten.add.Tensor"), "{typed}");
            assert!(!OpName::new(typed).matches("aten.addmm.default"), "{typed}");
        }
        assert!(!OpName::new("aten.add.Scalar").matches("aten.add.Tensor"));
        assert!(OpName::new("mine::scale").matches("mine.scale.default"));
    }
}
