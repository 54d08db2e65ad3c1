//! The one cost model: the larger of arithmetic over speed and traffic over bandwidth, plus a launch.

use depute_ir::ops::Kind;
use depute_ir::quantization::{Operand, Parameters, QuantizedOp};
use depute_ir::{DType, Graph, NodeView};
use serde::{Deserialize, Serialize};

use crate::view::bytes;

/// What a call asks of any device, for [typical](depute_ir::Dim::typical) sizes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Work {
    /// Its arithmetic.
    pub flops: f64,
    /// Whether that is done in 16-bit floats.
    pub is_half: bool,
    /// Whether that is done in 8-bit integers.
    pub is_int8: bool,
    /// The constants that it reads, which come from main memory.
    pub weight_bytes: f64,
    /// Its other operands, those inside lists too, and its results. These may be in a cache.
    pub value_bytes: f64,
    /// The kernels that it starts.
    pub launches: f64,
}

impl Work {
    /// The work of a node as it is written. Leaves, getitems and views have none.
    pub fn of(node: NodeView<'_>) -> Work {
        let mut moves_data = node.as_delegate().is_some();
        node.for_each_part(&mut |part| moves_data |= part.op().is_some_and(|op| op.kind() != Kind::View));
        if !moves_data {
            return Work::default();
        }
        let results: f64 = node.val.tensors().iter().map(|tensor| tensor.bytes().typical() as f64).sum();
        let is_half = node.val.tensors().first().is_some_and(|first| matches!(first.dtype, DType::F16 | DType::BF16));
        let mut work =
            Work { flops: node.flops() as f64, is_half, value_bytes: results, launches: 1.0, ..Work::default() };
        let picks = ["aten.embedding", "aten.index_select", "aten.index", "aten.gather"].iter().any(|op| node.is(op));
        for (position, operand) in node.inputs().enumerate() {
            let read = if picks && position == 0 { results } else { bytes(operand) as f64 };
            *if is_weight(operand) { &mut work.weight_bytes } else { &mut work.value_bytes } += read;
        }
        work
    }

    /// The work of a quantized op as one kernel. It reads and writes integers, and its conversions cost nothing more.
    pub fn of_quantized(graph: &Graph, quantized: &QuantizedOp) -> Work {
        let op = graph.node(quantized.op);
        let mut work = Work::of(op);
        if work.launches == 0.0 {
            return work;
        }
        work.is_int8 = quantized
            .operands
            .iter()
            .all(|operand| graph.node(operand.value).tensor().is_some_and(|tensor| tensor.dtype.is_8_bit()));
        work.weight_bytes = 0.0;
        work.value_bytes = bytes(graph.node(quantized.result)) as f64;
        let operands = quantized.operands.iter().chain(&quantized.bias).chain(&quantized.residual);
        for (position, operand) in operands.enumerate() {
            let stored = graph.node(operand.value);
            let share_read =
                if op.is("aten.embedding") && position == 0 { elements(op) / elements(stored).max(1.0) } else { 1.0 };
            *if is_weight(stored) { &mut work.weight_bytes } else { &mut work.value_bytes } +=
                share_read * operand_bytes(graph, operand);
        }
        work
    }
}

fn elements(node: NodeView<'_>) -> f64 {
    node.tensor().map_or(0.0, |tensor| tensor.numel().typical() as f64)
}

/// A dynamic operand is read as floats. A weight counts with its scales, and int4 as two to a byte.
fn operand_bytes(graph: &Graph, operand: &Operand) -> f64 {
    let stored = graph.node(operand.value);
    let Some(scheme) = &operand.scheme else { return bytes(stored) as f64 };
    match &scheme.parameters {
        Parameters::Dynamic { choice: Some(choice), .. } => bytes(graph.node(choice.source)) as f64,
        Parameters::Static { scales, .. } if is_weight(stored) => {
            let is_int4 = scheme.range.end().abs_diff(*scheme.range.start()) < 16;
            let integers = if is_int4 { elements(stored) / 2.0 } else { bytes(stored) as f64 };
            integers + scales.tensor_type().bytes().typical() as f64
        }
        _ => bytes(stored) as f64,
    }
}

/// Whether this is a constant or a plain view of one.
fn is_weight(node: NodeView<'_>) -> bool {
    let is_view = node.op().is_some_and(|op| op.kind() == Kind::View) || node.is("aten.t") || node.is("aten.transpose");
    node.as_constant().is_some() || is_view && node.inputs().any(|viewed| viewed.as_constant().is_some())
}

/// How fast a device is. `docs/placement.md` describes its JSON file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct DeviceProfile {
    /// The backend that drives the device.
    pub backend: String,
    /// What the device is, and where the figures come from.
    #[serde(default)]
    pub source: String,
    /// Arithmetic in f32, in 10^9 operations a second.
    pub gflops: f64,
    /// The same in 16-bit floats, if that differs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub half_gflops: Option<f64>,
    /// The same in 8-bit integers, if it has kernels for quantized ops.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub int8_gops: Option<f64>,
    /// The bandwidth of its main memory, in GB/s.
    pub memory_gbps: f64,
    /// The bandwidth at which one kernel's results reach the next, if a cache makes that higher.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cache_gbps: Option<f64>,
    /// What each kernel costs to start, in microseconds.
    pub launch_us: f64,
    /// How much memory weights and state may take, in MB.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_mb: Option<f64>,
    /// The way to and from the host's memory. The host has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host_link: Option<Link>,
    /// The way to other devices of its kind.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peer_link: Option<Link>,
}

/// A connection between two memories.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Link {
    /// In one direction, in GB/s.
    pub gbps: f64,
    /// What any message costs, in microseconds.
    pub latency_us: f64,
}

impl Link {
    /// The time for one message.
    pub fn seconds(&self, bytes: f64) -> f64 {
        self.latency_us * 1e-6 + bytes / (self.gbps * 1e9)
    }
}

impl DeviceProfile {
    /// A device that shares the host's memory.
    pub fn new(backend: &str, gflops: f64, memory_gbps: f64, launch_us: f64) -> DeviceProfile {
        DeviceProfile { backend: backend.to_owned(), gflops, memory_gbps, launch_us, ..DeviceProfile::default() }
    }

    /// Reads a profile's JSON, and refuses figures that no device has.
    pub fn from_json(text: &str) -> Result<DeviceProfile, String> {
        let mut profile: DeviceProfile =
            serde_json::from_str(text).map_err(|error| format!("not a profile: {error}"))?;
        profile.backend = profile.backend.trim().to_owned();
        let links = || profile.host_link.iter().chain(&profile.peer_link);
        let mut rates = [
            Some(profile.gflops),
            profile.half_gflops,
            profile.int8_gops,
            Some(profile.memory_gbps),
            profile.cache_gbps,
        ]
        .into_iter()
        .flatten()
        .chain(links().map(|link| link.gbps));
        let mut amounts = links().map(|link| link.latency_us).chain([profile.launch_us]).chain(profile.memory_mb);
        if rates.all(|rate| (1e-9..1e12).contains(&rate)) && amounts.all(|amount| (0.0..1e12).contains(&amount)) {
            return Ok(profile);
        }
        Err("a profile's speeds must be positive, its other figures must not be negative, and all must be under 1e12"
            .into())
    }

    /// The predicted time for some work.
    pub fn seconds(&self, work: Work) -> f64 {
        let float_rate = self.half_gflops.filter(|_| work.is_half).unwrap_or(self.gflops);
        let arithmetic = work.flops / self.int8_gops.filter(|_| work.is_int8).unwrap_or(float_rate);
        let traffic =
            work.weight_bytes / self.memory_gbps + work.value_bytes / self.cache_gbps.unwrap_or(self.memory_gbps);
        arithmetic.max(traffic) * 1e-9 + work.launches * self.launch_us * 1e-6
    }

    /// The predicted time to move a value to or from the host.
    pub fn transfer_seconds(&self, bytes: f64) -> f64 {
        self.host_link.filter(|_| bytes > 0.0).map_or(0.0, |link| link.seconds(bytes))
    }
}
