use std::sync::Arc;

/// Longer lines of code are cut in messages.
const LONGEST_CODE: usize = 100;

/// Where in the PyTorch model a node came from. Nodes that a pass makes from it share it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Origin {
    /// The call in the model that the node is part of.
    pub source_fn: Option<SourceFn>,
    /// The modules that were running, outermost first.
    pub module_stack: Arc<[ModuleCall]>,
    /// Python's traceback, outermost call first.
    pub stack_trace: Option<Arc<str>>,
}

/// One call of a `torch.nn` module or of a function.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct SourceFn {
    /// A class such as `torch.nn.Linear`, or a function's bare name such as `add`.
    pub kind: Arc<str>,
    /// Which of the program's calls of that kind this is, counted from zero.
    pub instance: u32,
}

impl SourceFn {
    /// One call of `kind`.
    pub fn new(kind: Arc<str>, instance: u32) -> SourceFn {
        SourceFn { kind, instance }
    }
}

/// One call of a module.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ModuleCall {
    /// The attribute path from the model, such as `layers.0.mlp`; empty for the model itself.
    pub path: Arc<str>,
    /// The class, such as `torch.nn.Linear`.
    pub class: Arc<str>,
    /// Which call of that module this is, counted from zero.
    pub call: u32,
}

impl ModuleCall {
    /// One call of the module at `path`.
    pub fn new(path: Arc<str>, class: Arc<str>, call: u32) -> ModuleCall {
        ModuleCall { path, class, call }
    }
}

impl Origin {
    /// An origin with the given parts.
    pub fn new(source_fn: Option<SourceFn>, module_stack: Arc<[ModuleCall]>, stack_trace: Option<Arc<str>>) -> Self {
        Origin { source_fn, module_stack, stack_trace }
    }

    /// The path of the innermost module.
    pub fn module(&self) -> Option<&str> {
        self.module_stack.last().map(|frame| &*frame.path)
    }

    /// The innermost line of the model's own code, such as ``model.py:12 `x = self.a(x)` ``.
    pub fn source_line(&self) -> Option<String> {
        let mut lines = self.stack_trace.as_deref()?.lines().map(str::trim).peekable();
        let mut best: Option<(bool, String)> = None;
        while let Some(line) = lines.next() {
            let Some((file, rest)) = line.strip_prefix("File \"").and_then(|rest| rest.split_once("\", line ")) else {
                continue;
            };
            let number = rest.split(',').next().unwrap_or(rest);
            let code = lines.next_if(|next| !next.starts_with("File \"")).map(|code| {
                match code.char_indices().nth(LONGEST_CODE) {
                    Some((end, _)) => format!(" `{}...`", &code[..end]),
                    None => format!(" `{code}`"),
                }
            });
            // `<eval_with_key>` is code that PyTorch generated.
            let is_own =
                !file.starts_with("<eval_with_key>") && !file.split(['/', '\\']).any(|folder| folder == "torch");
            if is_own || !matches!(best, Some((true, _))) {
                best = Some((is_own, format!("{file}:{number}{}", code.unwrap_or_default())));
            }
        }
        best.map(|(_, line)| line)
    }
}
