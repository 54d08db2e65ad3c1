//! Derives each node's origin. Only a strict export records a source_fn, so every kind of export goes by this rule:
//!
//! 1. If the innermost module is a `torch.nn` class and no container, the call is that module's.
//! 2. Otherwise it is the torch function's that the export recorded.

use std::sync::Arc;

use depute_ir::{ModuleCall, Origin, SourceFn};
use hashbrown::{HashMap, HashSet};

use crate::schema::Metadata;

#[derive(Default)]
pub(super) struct Provenance {
    texts: HashSet<Arc<str>>,
    stacks: HashMap<String, Arc<[ModuleCall]>>,
    instances: HashMap<(usize, StackEntry), u32>,
    counts: HashMap<Arc<str>, u32>,
}

/// What the nodes of one call have in common within one of the archive's graphs.
#[derive(PartialEq, Eq, Hash)]
enum StackEntry {
    Module(Arc<[ModuleCall]>),
    Function(String),
}

impl Provenance {
    /// `graph` tells the archive's graphs apart, since each numbers its calls anew.
    pub fn origin(&mut self, metadata: &Metadata, graph: usize) -> Option<Arc<Origin>> {
        let stack = metadata.nn_module_stack.as_deref().map(|text| self.module_stack(text)).unwrap_or_default();
        let call = match stack.last().filter(|frame| is_stock_layer(&frame.class)) {
            Some(frame) => Some((frame.class.clone(), StackEntry::Module(stack.clone()))),
            None => {
                function_of(metadata).map(|(name, call)| (self.intern(name), StackEntry::Function(call.to_owned())))
            }
        };
        let source_fn = call.map(|(kind, call)| {
            let count = self.counts.entry(kind.clone()).or_default();
            let instance = *self.instances.entry((graph, call)).or_insert_with(|| std::mem::replace(count, *count + 1));
            SourceFn::new(kind, instance)
        });
        let origin = Origin::new(source_fn, stack, metadata.stack_trace.as_deref().map(|trace| self.intern(trace)));
        (origin != Origin::default()).then(|| Arc::new(origin))
    }

    fn intern(&mut self, text: &str) -> Arc<str> {
        self.texts.get_or_insert_with(text, |text| text.into()).clone()
    }

    /// Reads `key,path,class;...`. Keys are dropped, since in a strict export they are Python object ids.
    fn module_stack(&mut self, text: &str) -> Arc<[ModuleCall]> {
        if let Some(known) = self.stacks.get(text) {
            return known.clone();
        }
        let mut frames: Vec<ModuleCall> = Vec::new();
        for (key, path, class) in split_frames(text).filter(|(key, ..)| !key.contains("_empty_nn_module_stack")) {
            let path = path.strip_prefix("_export_root").map_or(path, |rest| rest.trim_start_matches('.'));
            let call = key.rsplit_once('@').and_then(|(_, count)| count.parse().ok()).unwrap_or(0);
            // A strict export's bodies start again from the root.
            if path.is_empty() && !frames.is_empty() {
                continue;
            }
            frames.push(ModuleCall::new(self.intern(path), self.intern(&public_class(class)), call));
        }
        self.stacks.entry_ref(text).or_insert(frames.into()).clone()
    }
}

/// The delimiters are not escaped, and the keys of a `ModuleDict` may hold them. A class never does.
fn split_frames(text: &str) -> impl Iterator<Item = (&str, &str, &str)> {
    let mut start = 0;
    let ends = text.match_indices(';').map(|(at, _)| at).chain([text.len()]);
    ends.filter_map(move |end| {
        let (names, class) = text.get(start..end)?.rsplit_once(',').filter(|(_, class)| class.contains('.'))?;
        let commas: Vec<usize> = names.match_indices(',').map(|(at, _)| at).collect();
        // A default export's key repeats the path, commas and all.
        let split = *commas.get(if names.starts_with("L_") { commas.len() / 2 } else { 0 })?;
        start = end + 1;
        Some((&names[..split], &names[split + 1..], class))
    })
}

/// `torch.nn.Linear` for `torch.nn.modules.linear.Linear`, also when it has a parametrization.
fn public_class(class: &str) -> String {
    let stock = class.strip_prefix("torch.nn.modules.").and_then(|rest| rest.rsplit('.').next());
    let stock = stock.or(class.strip_prefix("torch.nn.utils.parametrize.Parametrized"));
    stock.map_or(class.to_owned(), |name| format!("torch.nn.{name}"))
}

fn is_stock_layer(class: &str) -> bool {
    let containers = ["Module", "Sequential", "ModuleList", "ModuleDict", "ParameterList", "ParameterDict"];
    class.strip_prefix("torch.nn.").is_some_and(|name| !containers.contains(&name))
}

/// The function's bare name, and the text that tells this call from others.
fn function_of(metadata: &Metadata) -> Option<(&str, &str)> {
    let call = metadata.torch_fn.as_deref().or(metadata.source_fn_stack.as_deref())?;
    // An op that was called directly is recorded with its overload, as in `OpOverload.add.Tensor`.
    let name = match call.split_once(";OpOverload.") {
        Some((_, op)) => op.split('.').next(),
        None => call.rsplit(['.', ',', ';']).next(),
    };
    Some((name?, call))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delimiters_in_a_path_do_not_split_it() {
        let text = "L__self__,,m.Model;L__self__d.a,b;c@2,d.a,b;c,torch.nn.modules.linear.Linear";
        let stack = Provenance::default().module_stack(text);
        let frames: Vec<_> = stack.iter().map(|frame| (&*frame.path, &*frame.class, frame.call)).collect();
        assert_eq!(frames, [("", "m.Model", 0), ("d.a,b;c", "torch.nn.Linear", 2)]);
    }
}
