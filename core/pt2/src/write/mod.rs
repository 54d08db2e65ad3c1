//! From a [`Program`] to an archive that `torch.export.load` opens. This file handles the signature and the zip.

mod arguments;
mod graph;
mod memory;
mod provenance;
mod sizes;

use std::collections::BTreeSet;
use std::io::Write;

use depute_ir::ops::Args;
use depute_ir::{Graph, MappedFiles, NodeKind, NodeView, Op, Program, Slot, Storage, Weight, WeightKind, passes};
use hashbrown::HashMap;
use serde_json::json;
use zip::write::SimpleFileOptions;

use crate::Result;
use crate::error::unsupported;
use crate::schema::*;
use graph::{GraphWriter, weights_in};
use sizes::SymbolNames;

const SCHEMA_MINOR: u32 = 20;
const OPSET: u32 = 10;

/// Expands the composite ops that PyTorch lacks, or that give other results there.
fn without_ops_of_our_own(program: &Program) -> Result<Program> {
    let mut ours = BTreeSet::new();
    program.graph().walk(&mut |node| {
        let differs = |op: &&Op| {
            op.name().starts_with("depute.") || op.family().contains("embedding_bag") || !node.defines().is_empty()
        };
        ours.extend(node.op().filter(|op| op.is_composite()).filter(differs).map(|op| op.name().to_owned()));
    });
    if ours.is_empty() {
        return Ok(program.clone());
    }
    let stays = move |args: &Args<'_>| {
        let name = args.op().name();
        !name.starts_with("depute.") && (!ours.contains(name) || passes::needs_our_own(args))
    };
    Ok(program.with_graph(passes::decompose(program.graph(), stays)?)?)
}

/// Arithmetic on pairs is written as it is, but PyTorch's Fourier transforms take no pairs.
fn check_is_real(program: &Program) -> Result<()> {
    let interface = program.interface();
    if interface.inputs.iter().chain(&interface.outputs).any(|slot| matches!(slot, Slot::Complex)) {
        return Err(unsupported!(
            "complex inputs and outputs cannot be written; pass them as `view_as_real` gives them"
        ));
    }
    let mut foreign = None;
    program.graph().walk(&mut |node| {
        let is_foreign = |op: &Op| ["depute.", "complex."].iter().any(|namespace| op.name().starts_with(namespace));
        foreign = foreign.or(node.op().is_some_and(is_foreign).then_some(node));
    });
    foreign.map_or(Ok(()), |node| Err(unsupported!("{} cannot be written as an op of PyTorch's", node.describe())))
}

pub(crate) fn program(program: &Program, sink: &mut dyn Write) -> Result<()> {
    if let Some(delegate) = program.graph().delegates().first() {
        return Err(unsupported!("{} is compiled code, which a .pt2 archive cannot hold", delegate.name));
    }
    let program = &without_ops_of_our_own(program)?;
    check_is_real(program)?;
    let graph = memory::make_explicit(program.graph())?;
    let symbols = SymbolNames::of(program);
    let mut writer = GraphWriter::new(&graph, &symbols);
    let mut signature = Signature::default();
    let mut payloads = Payloads::default();
    let mut weights = weights_in(&graph);
    // PyTorch wants parameters, buffers and constants in that order, and all before the user's inputs.
    weights.sort_by_key(|(_, weight)| weight.kind as u8);
    for (node, weight) in weights {
        let is_written = matches!(node.kind, NodeKind::State(_));
        let kind =
            if is_written && weight.kind == WeightKind::Constant { WeightKind::TransientBuffer } else { weight.kind };
        let arg = writer.weight(node, weight)?;
        payloads.add(weight, kind, is_written, writer.meta_of(&arg)?);
        signature.input_specs.push(weight_spec(arg, weight.name.clone(), kind));
    }
    user_inputs(program, &graph, &mut writer, &mut signature)?;
    writer.nodes()?;
    results(program, &graph, &mut writer, &mut signature)?;

    let custom = program.interface().rank.map(|rank| json!({crate::RANK_KEY: rank}).to_string());
    let exported = ExportedProgram {
        graph_module: GraphModule {
            graph: writer.json,
            signature,
            module_call_graph: vec![root_call(program)],
            metadata: Metadata { custom, ..Metadata::default() },
        },
        opset_version: [("aten".to_owned(), OPSET)].into(),
        range_constraints: symbols.ranges(),
        schema_version: SchemaVersion { major: SCHEMA_MAJOR, minor: SCHEMA_MINOR },
        verifiers: vec!["ATEN".into()],
        torch_version: "2.15.0".into(),
        guards_code: program.interface().guards.iter().map(|guard| sizes::guard_code(&guard.rule, &graph)).collect(),
    };
    for (name, contents) in &program.interface().extra_files {
        payloads.files.push((format!("{}{name}", crate::extra_file::FOLDER), contents.clone()));
    }
    zip(&exported, payloads, program.mapped_files(), sink).map_err(crate::Error::Io)
}

fn weight_spec(arg: Named, name: String, kind: WeightKind) -> InputSpec {
    match kind {
        WeightKind::Parameter => InputSpec::Parameter { arg, parameter_name: name },
        WeightKind::Buffer | WeightKind::TransientBuffer => {
            InputSpec::Buffer { arg, buffer_name: name, persistent: kind == WeightKind::Buffer }
        }
        _ => InputSpec::TensorConstant { arg, tensor_constant_name: name },
    }
}

fn slots_or_tensors(slots: &[Slot], count: usize) -> Vec<Slot> {
    if slots.is_empty() { vec![Slot::Tensor; count] } else { slots.to_vec() }
}

fn user_inputs(
    program: &Program,
    graph: &Graph,
    writer: &mut GraphWriter<'_>,
    signature: &mut Signature,
) -> Result<()> {
    let mut inputs = graph.inputs();
    for slot in slots_or_tensors(&program.interface().inputs, graph.inputs().count()) {
        if let Slot::Fixed { name, value } = slot {
            let value = writer.argument(&value, "")?;
            writer.json.inputs.push(value.clone());
            signature.input_specs.push(InputSpec::ConstantInput { name, value });
        } else if let Some(input) = inputs.next() {
            signature.input_specs.push(InputSpec::UserInput { arg: writer.input(input)? });
        }
    }
    Ok(())
}

/// Writes come first, as entries of the signature.
fn results(program: &Program, graph: &Graph, writer: &mut GraphWriter<'_>, signature: &mut Signature) -> Result<()> {
    let mut writes = graph.write_backs().to_vec();
    writes.sort_by_key(|write| matches!(graph.node(write.target).kind, NodeKind::Input));
    for write in writes {
        let arg: Named = writer.named(write.value)?;
        let target: NodeView<'_> = graph.node(write.target);
        writer.json.outputs.push(Argument::AsTensor(arg.clone()));
        signature.output_specs.push(match &target.kind {
            NodeKind::State(weight) if weight.kind == WeightKind::Parameter => {
                OutputSpec::ParameterMutation { arg, parameter_name: weight.name.clone() }
            }
            NodeKind::State(weight) => OutputSpec::BufferMutation { arg, buffer_name: weight.name.clone() },
            _ => OutputSpec::UserInputMutation { arg, user_input_name: target.name.to_string() },
        });
    }
    let mut outputs = graph.outputs().iter();
    for slot in slots_or_tensors(&program.interface().outputs, outputs.len()) {
        let value = if let Slot::Fixed { value, .. } = slot { value } else { outputs.next().copied().into() };
        let arg = writer.argument(&value, "")?;
        writer.json.outputs.push(arg.clone());
        signature.output_specs.push(OutputSpec::UserOutput { arg });
    }
    Ok(())
}

/// A program that did not come from PyTorch takes and gives flat tuples.
fn root_call(program: &Program) -> ModuleCallEntry {
    fn tree(kind: Option<&str>, context: Option<&str>, children: Vec<serde_json::Value>) -> serde_json::Value {
        json!({"type": kind, "context": context, "children_spec": children})
    }
    let tuple = |children| tree(Some("builtins.tuple"), Some("null"), children);
    let flat = |count: usize| tuple(vec![tree(None, None, Vec::new()); count]);
    let interface = program.interface();
    let graph = program.graph();
    let arguments = || tuple(vec![flat(graph.inputs().count()), tree(Some("builtins.dict"), Some("[]"), Vec::new())]);
    let signature = ModuleCallSignature {
        inputs: Vec::new(),
        outputs: Vec::new(),
        in_spec: interface.input_tree.clone().unwrap_or_else(|| json!([1, arguments()]).to_string()),
        out_spec: interface.output_tree.clone().unwrap_or_else(|| json!([1, flat(graph.outputs().len())]).to_string()),
        forward_arg_names: Some(interface.argument_names.clone()).filter(|names| !names.is_empty()),
    };
    ModuleCallEntry { fqn: String::new(), signature: Some(signature) }
}

#[derive(Default)]
struct Payloads {
    weights: PayloadConfig,
    constants: PayloadConfig,
    /// Tied weights share a file.
    names: HashMap<(bool, String), String>,
    files: Vec<(String, Storage)>,
}

impl Payloads {
    fn add(&mut self, weight: &Weight, kind: WeightKind, is_written: bool, meta: TensorMeta) {
        let in_state_dict = matches!(kind, WeightKind::Parameter | WeightKind::Buffer);
        let storage = weight.tensor.storage();
        let (folder, stem, config) = if in_state_dict {
            ("weights", "weight", &mut self.weights)
        } else {
            ("constants", "tensor", &mut self.constants)
        };
        // An artifact stores equal first values once, but a write to one must not show in another.
        let key = if is_written { weight.name.clone() } else { storage.key() };
        let name = self.names.entry((in_state_dict, key)).or_insert_with(|| {
            let name = format!("{stem}_{}", self.files.len());
            self.files.push((format!("data/{folder}/{name}"), storage.clone()));
            name
        });
        let payload = Payload {
            path_name: name.clone(),
            is_param: kind == WeightKind::Parameter,
            use_pickle: false,
            tensor_meta: Some(meta),
        };
        config.config.insert(weight.name.clone(), payload);
    }
}

fn zip(
    exported: &ExportedProgram,
    payloads: Payloads,
    files: &MappedFiles,
    sink: &mut dyn Write,
) -> std::io::Result<()> {
    let texts = [
        ("data/weights/model_weights_config.json", serde_json::to_vec(&payloads.weights)?),
        ("data/constants/model_constants_config.json", serde_json::to_vec(&payloads.constants)?),
        ("models/model.json", serde_json::to_vec(exported)?),
        ("data/sample_inputs/model.pt", Vec::new()),
        ("archive_format", "pt2".into()),
        ("archive_version", "0".into()),
        (".data/version", "6\n".into()),
        ("byteorder", "little".into()),
    ];
    let options = SimpleFileOptions::default()
        .compression_method(zip::CompressionMethod::Stored)
        .last_modified_time(zip::DateTime::default());
    let mut zip = zip::ZipWriter::new_stream(sink);
    let mut add = |path: &str, contents: &Storage| {
        zip.start_file(
            format!("model/{path}"),
            options.with_alignment(64).large_file(contents.size() >= u32::MAX as usize),
        )?;
        contents.write(&mut zip)
    };
    for (path, contents) in &payloads.files {
        add(path, contents)?;
    }
    // Before the program is added, so that not even a pipe gets a whole archive of changed weights.
    files.check().map_err(std::io::Error::other)?;
    for (path, text) in texts {
        add(path, &Storage::new(text))?;
    }
    zip.finish()?;
    Ok(())
}
