use depute_ir::{ModuleCall, Origin};

use crate::schema::Metadata;

/// Metadata from which the reader derives the same origin again. It has a source_fn stack, as a strict export does.
pub(super) fn metadata(origin: &Origin) -> Metadata {
    let frame = |frame: &ModuleCall| {
        let call = if frame.call == 0 { String::new() } else { format!("@{}", frame.call) };
        format!("L__self__{}{call},{},{}", frame.path, frame.path, frame.class)
    };
    let frames: Vec<String> = origin.module_stack.iter().map(frame).collect();
    let call = origin.source_fn.as_ref().map(|source| {
        let function = source.kind.rsplit('.').next().unwrap_or(&source.kind);
        let target = if source.kind.contains('.') { source.kind.to_string() } else { format!("torch.{function}") };
        (format!("{}_{}", function.to_lowercase(), source.instance + 1), function, target)
    });
    Metadata {
        stack_trace: origin.stack_trace.as_deref().map(str::to_owned),
        nn_module_stack: (!frames.is_empty()).then(|| frames.join(";")),
        source_fn_stack: call.as_ref().map(|(name, _, target)| format!("{name},{target}")),
        torch_fn: call.map(|(name, function, _)| format!("{name};function.{function}")),
        custom: None,
    }
}
