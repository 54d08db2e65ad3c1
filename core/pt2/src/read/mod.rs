//! From the archive's JSON to a [`Program`]. This file handles the signature.

mod autocast;
mod calls;
mod complex;
mod control;
mod expression;
mod guards;
mod memory;
mod number;
mod pickled_weights;
mod provenance;
mod scalars;
mod scope;
mod subclasses;
mod symbols;
mod vmap;
mod weights;

use depute_ir::{Arg, Builder, Interface, NodeId, Program, Slot, Val, Weight, WeightKind, passes};
use hashbrown::HashMap;

use crate::Result;
use crate::archive::Archive;
use crate::error::{damaged, unsupported};
use crate::schema::{Argument, ExportedProgram, InputSpec, OutputSpec, SCHEMA_MAJOR, Versions};
use provenance::Provenance;
use scope::{Binding, Reader, Scope};
use symbols::Symbols;
use weights::{ArchiveWeights, StoredWeight};

pub(crate) fn program(archive: &mut Archive<'_>) -> Result<Program> {
    let exported = parse(archive)?;
    let module = &exported.graph_module;
    let mut reader = Reader::new(Builder::new(), Symbols::new(&exported.range_constraints), Provenance::default());
    let mut scope = Scope::new(&module.graph, 0);
    let mut interface = Interface::default();
    interface.extra_files = archive.extra_files()?;

    let mut weights = ArchiveWeights::open(archive)?;
    let mut owned = HashMap::new();
    for spec in &module.signature.input_specs {
        let Some((placeholder, name, kind)) = weight_of(spec) else {
            interface.inputs.extend(reader.user_input(&mut scope, spec)?);
            continue;
        };
        match weights.read(name)? {
            StoredWeight::Plain { tensor, requires_grad } => {
                let id = reader.weight(&mut scope, placeholder, Weight::new(name, kind, tensor), requires_grad)?;
                owned.insert(name, id);
            }
            StoredWeight::Subclass(inner) => scope.bind(placeholder, reader.subclass(placeholder, name, kind, inner)),
        }
    }
    interface.guards = guards::read(&exported, &reader, &scope);
    reader.nodes(&mut scope)?;
    let outputs = reader.results(&scope, &module.signature.output_specs, &owned, &mut interface)?;

    if let Some(call) = module.module_call_graph.first().and_then(|entry| entry.signature.as_ref()) {
        interface.input_tree = Some(call.in_spec.clone());
        interface.output_tree = Some(call.out_spec.clone());
        interface.argument_names = call.forward_arg_names.clone().unwrap_or_default();
    }
    let custom =
        module.metadata.custom.as_deref().and_then(|text| serde_json::from_str::<serde_json::Value>(text).ok());
    interface.rank = custom.and_then(|custom| custom.get(crate::RANK_KEY)?.as_u64()?.try_into().ok());
    let mut graph = reader.graph.finish(outputs);
    weights::check_state_is_apart(&graph)?;
    if graph.nodes().any(|node| node.bodies().next().is_some()) {
        graph = passes::sink_constants(&graph)?;
    }
    Ok(Program::with_interface(graph, interface)?)
}

fn parse(archive: &mut Archive<'_>) -> Result<ExportedProgram> {
    let path = format!("models/{}.json", archive.program);
    let parsed = archive.json::<ExportedProgram>(&path);
    let versions = match &parsed {
        Ok(Some(exported)) => Some((exported.schema_version, exported.torch_version.clone())),
        _ => archive
            .json::<Versions>(&path)
            .ok()
            .flatten()
            .map(|versions| (versions.schema_version, versions.torch_version)),
    };
    if let Some((schema, torch)) = versions.filter(|(schema, _)| schema.major != SCHEMA_MAJOR) {
        let age = if schema.major < SCHEMA_MAJOR { "old" } else { "new" };
        return Err(unsupported!(
            "torch {torch} is too {age}: it wrote schema {}, and schema {SCHEMA_MAJOR} is read",
            schema.major
        ));
    }
    parsed?.ok_or_else(|| damaged!("{path} is missing"))
}

/// The placeholder's name, the weight's name and its kind.
fn weight_of(spec: &InputSpec) -> Option<(&str, &str, WeightKind)> {
    match spec {
        InputSpec::Parameter { arg, parameter_name } => Some((&arg.name, parameter_name, WeightKind::Parameter)),
        InputSpec::Buffer { arg, buffer_name, persistent: true } => Some((&arg.name, buffer_name, WeightKind::Buffer)),
        InputSpec::Buffer { arg, buffer_name, .. } => Some((&arg.name, buffer_name, WeightKind::TransientBuffer)),
        InputSpec::TensorConstant { arg, tensor_constant_name } => {
            Some((&arg.name, tensor_constant_name, WeightKind::Constant))
        }
        _ => None,
    }
}

fn slot_of(scope: &Scope<'_>, tensor: &Argument) -> Slot {
    if tensor.name().is_some_and(|name| scope.is_complex(name)) { Slot::Complex } else { Slot::Tensor }
}

impl Reader<'_> {
    fn weight<'g>(
        &mut self,
        scope: &mut Scope<'g>,
        placeholder: &'g str,
        weight: Weight,
        requires_grad: bool,
    ) -> Result<NodeId> {
        let recorded = self.symbols.tensor_type(scope.meta(placeholder)?)?;
        let builder = self.graph.builder();
        let id = builder.weight(placeholder, weight);
        if let Some(recorded) = recorded {
            // The placeholder's own flag shows the state that tracing left a written buffer in.
            builder
                .refine(id, recorded.with_grad(requires_grad).into())
                .map_err(|error| damaged!("the weight `{placeholder}`: {error}"))?;
        }
        scope.bind(placeholder, Binding::Tensor(id));
        Ok(id)
    }

    fn user_input<'g>(&mut self, scope: &mut Scope<'g>, spec: &'g InputSpec) -> Result<Option<Slot>> {
        let arg = match spec {
            InputSpec::UserInput { arg } => arg,
            InputSpec::ConstantInput { name, value } => {
                return Ok(Some(Slot::Fixed { name: name.clone(), value: self.arg(scope, value)? }));
            }
            InputSpec::CustomObj { custom_obj_name } => {
                return Err(unsupported!("`{custom_obj_name}` is a TorchScript object, which is stored pickled"));
            }
            _ => return Ok(None),
        };
        let Some(name) = arg.name() else {
            return Ok(Some(Slot::Fixed { name: String::new(), value: self.arg(scope, arg)? }));
        };
        let unreadable = || unsupported!("the size of the input `{name}` is no expression that can be checked");
        let (binding, slot) = match arg {
            Argument::AsTensor(_) => {
                let meta = scope.meta(name)?;
                meta.sizes.iter().for_each(|size| self.symbols.declare_in(size));
                let tensor = self.symbols.tensor_type(meta)?.ok_or_else(unreadable)?;
                (Binding::Tensor(self.graph.builder().input(name, tensor)), slot_of(scope, arg))
            }
            _ => {
                let value = scope.json.sym_int_values.get(name).ok_or_else(unreadable)?;
                self.symbols.declare_in(value);
                let size = self.symbols.dim(value).ok_or_else(unreadable)?;
                self.graph.builder().input(name, Val::Size(size.clone()));
                (Binding::Exact(number::Number::Int(size)), Slot::Number)
            }
        };
        scope.bind(name, binding);
        Ok(Some(slot))
    }

    /// Gives the user's outputs, and turns the mutations that a decomposed export lists into writes.
    fn results(
        &mut self,
        scope: &Scope<'_>,
        specs: &[OutputSpec],
        weights: &HashMap<&str, NodeId>,
        interface: &mut Interface,
    ) -> Result<Vec<NodeId>> {
        if specs.len() != scope.json.outputs.len() {
            return Err(damaged!("the signature does not list every output"));
        }
        self.graph.builder().set_origin(None);
        let mut outputs = Vec::new();
        let mut writes = Vec::new();
        for (spec, output) in specs.iter().zip(&scope.json.outputs) {
            let target = match spec {
                OutputSpec::Token { .. } => continue,
                OutputSpec::BufferMutation { buffer_name: name, .. }
                | OutputSpec::ParameterMutation { parameter_name: name, .. } => {
                    Some(*weights.get(name.as_str()).ok_or_else(|| damaged!("`{name}` is written, but is not there"))?)
                }
                OutputSpec::UserInputMutation { user_input_name, .. } => Some(scope.tensor(user_input_name)?),
                OutputSpec::GradientToParameter { parameter_name, .. } => {
                    interface.gradients.push((outputs.len(), parameter_name.clone()));
                    None
                }
                _ => None,
            };
            match (target, self.arg(scope, output)?) {
                (Some(target), Arg::Value(value)) => writes.push((target, self.graph.read(value)?)),
                (Some(_), _) => return Err(damaged!("a written value is no tensor")),
                (None, value @ (Arg::None | Arg::Str(_))) => {
                    interface.outputs.push(Slot::Fixed { name: String::new(), value })
                }
                (None, value) => {
                    interface.outputs.push(if matches!(value, Arg::Value(_)) {
                        slot_of(scope, output)
                    } else {
                        Slot::Number
                    });
                    let variable = self.as_tensor(value, depute_ir::DType::F32)?;
                    outputs.push(self.graph.read(variable)?);
                }
            }
        }
        writes.into_iter().try_for_each(|(target, value)| self.graph.write(target, value))?;
        self.graph.keep_restrided_weights()?;
        Ok(outputs)
    }
}
