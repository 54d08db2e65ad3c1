//! A plugin as a [`Backend`], with a partitioner of its own that asks it about each graph as a whole.

use std::ffi::c_char;
use std::ptr::null;

use depute_ir::{Compiled, Graph, NodeId, NodeView, Options, Program};
use depute_lower::{Backend, Declined, GraphView, Partitioner, PluginError, RegionView, Settings, Tags, Tolerance};
use depute_runtime::artifact::embedded;

use super::graph::LentGraph;
use super::output::{Claims, Output};
use super::{Plugin, outcome};
use crate::convert::{Arena, text};
use crate::types::{DeputeGraph, DeputeOption, DeputeOptions, DeputeOutput, DeputeTraits};

const ONLY_RUNS: &str = "this plugin only runs artifacts";

type EmittingHook = unsafe extern "C" fn(*const DeputeGraph, *const DeputeOptions, *mut DeputeOutput) -> *const c_char;

fn lend_options(options: &Options, arena: &Arena) -> *const DeputeOptions {
    let items = options.iter().map(|(name, value)| DeputeOption { name: arena.text(name), value: arena.text(value) });
    arena.one(DeputeOptions { items: arena.list(items), count: options.len() })
}

fn emitted_by(hook: EmittingHook, graph: &Graph, options: &Options) -> Result<Compiled, PluginError> {
    LentGraph::lend(graph, |source| {
        let mut output = Output { source, compiled: Compiled::default() };
        // SAFETY: all three outlive the hook.
        unsafe { outcome(hook(source.handle(), lend_options(options, &source.arena), (&raw mut output).cast()))? }
        Ok(output.compiled)
    })
}

/// For a method that cannot return an error. Its caller is [`guarded`](depute_ir::guarded).
fn or_unwind<T>(answer: Result<T, PluginError>) -> T {
    answer.unwrap_or_else(|error| std::panic::resume_unwind(Box::new(error)))
}

impl Plugin {
    fn traits(&self, options: &Options) -> DeputeTraits {
        let mut traits = DeputeTraits::default();
        if let Some(describe) = self.table.describe {
            // SAFETY: both outlive the hook.
            or_unwind(unsafe { outcome(describe(lend_options(options, &Arena::default()), &mut traits)) });
        }
        traits
    }
}

impl Backend for Plugin {
    fn name(&self) -> &str {
        &self.name
    }

    /// Its own partitioner decides.
    fn supports(&self, _: NodeView<'_>) -> Result<(), Declined> {
        Ok(())
    }

    fn own_partitioner(&self, options: &Options) -> Option<Box<dyn Partitioner + '_>> {
        Some(Box::new(OwnPartitioner { plugin: self, options: options.clone() }))
    }

    fn run_passes(&self, graph: &Graph, options: &Options) -> Result<Option<Graph>, PluginError> {
        let Some(hook) = self.table.run_passes else { return Ok(None) };
        let encoded = emitted_by(hook, graph, options)?;
        Ok(if encoded.blob.is_empty() { None } else { Some(embedded::read(&encoded)?.graph().clone()) })
    }

    fn compile(&self, region: &Program, options: &Options) -> Result<Compiled, PluginError> {
        emitted_by(self.table.compile.ok_or(ONLY_RUNS)?, region.graph(), options)
    }

    fn least_snr_db(&self, options: &Options) -> Option<f64> {
        Some(self.traits(options).least_snr_db).filter(|least| *least != 0.0)
    }

    fn tolerance(&self, options: &Options) -> Tolerance {
        let traits = self.traits(options);
        Tolerance::default().with_relative(traits.relative_tolerance).with_steps(traits.step_tolerance)
    }
}

struct OwnPartitioner<'a> {
    plugin: &'a Plugin,
    options: Options,
}

impl Partitioner for OwnPartitioner<'_> {
    fn backend(&self) -> &dyn Backend {
        self.plugin
    }

    fn partition(&self, view: GraphView<'_>, tags: &mut Tags) -> Result<(), PluginError> {
        let hook = self.plugin.table.partition.ok_or(ONLY_RUNS)?;
        let mut claims = Claims::default();
        // SAFETY: all three outlive the hook.
        LentGraph::lend(view.graph(), |graph| unsafe {
            outcome(hook(graph.handle(), lend_options(&self.options, &graph.arena), (&raw mut claims).cast()))
        })?;
        let id_of = |number: u32| NodeId::new(number as usize);
        let mut is_claimed = vec![false; view.graph().node_count()];
        for (numbers, alone) in claims.groups {
            for number in &numbers {
                *is_claimed
                    .get_mut(*number as usize)
                    .ok_or_else(|| format!("it claimed node {number}, which is not there"))? = true;
            }
            match numbers[..] {
                _ if alone => tags.claim_alone(numbers.into_iter().map(id_of)),
                [only] => tags.claim(id_of(only)),
                _ => tags.claim_together(numbers.into_iter().map(id_of)),
            }
        }
        claims.refusals.into_iter().for_each(|(number, why)| tags.decline(id_of(number), Declined::because(why)));
        // Or a quantized op's conversions would go along with it, though the plugin has not been asked about them.
        for node in view.candidates().filter(|node| !is_claimed[node.id().index()]) {
            tags.decline(node.id(), Declined::because("the plugin does not claim it"));
        }
        Ok(())
    }

    fn settings(&self) -> Settings {
        let traits = self.plugin.traits(&self.options);
        let mut settings = Settings::default();
        settings.min_nodes = traits.min_nodes;
        settings.max_regions = Some(traits.max_regions).filter(|most| *most > 0);
        settings.max_weight_bytes = Some(traits.max_weight_bytes).filter(|most| *most > 0);
        settings.connected = traits.connected;
        settings
    }

    fn review(&self, region: RegionView<'_>) -> Result<(), Declined> {
        let Some(hook) = self.plugin.table.review else { return Ok(()) };
        let ask = |graph: &LentGraph<'_>| {
            let mut objection = null();
            // SAFETY: all three outlive the hook, which leaves the objection null or sets it to a string.
            unsafe {
                outcome(hook(graph.handle(), lend_options(&self.options, &graph.arena), &mut objection))?;
                Ok(text(objection).map(Declined::because))
            }
        };
        let graph = or_unwind(region.to_graph().map_err(PluginError::from));
        or_unwind(LentGraph::lend(&graph, ask)).map_or(Ok(()), Err)
    }
}
