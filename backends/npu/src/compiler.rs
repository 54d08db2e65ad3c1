//! Turns a region's layers into instructions: it assigns layouts, plans the SRAM and cuts weights into tiles.

use std::collections::HashMap;

use depute::ir::{Graph, NodeId};
use depute::kit::{Arena, ChannelOrder, Layouts, Lifetime};
use depute::lower::PluginError;
use depute::quantization::QuantizedOp;

use crate::isa::{ALIGNMENT, IMAGE_MEMORY, Image, Instruction, Multiplier, Output, Step, Term, WEIGHT_MEMORY};
use crate::layer::{Filter, Kind, Layer, Value, image_of};

type Result<T> = std::result::Result<T, PluginError>;

/// The instructions, and the contents of DRAM. The layer named `fault` gets one wrong channel, to try the tools on.
pub fn compile(graph: &Graph, fault: Option<&str>) -> Result<(Vec<Step>, Vec<u8>)> {
    let mut ops = QuantizedOp::all(graph);
    ops.sort_by_key(|op| op.result);
    let layers = ops.iter().map(|op| Ok(Layer::of(graph, op)?)).collect::<Result<Vec<_>>>()?;

    // A layer's conversions and its activation run with it, so they have its order.
    let mut required = HashMap::new();
    for (op, layer) in ops.iter().zip(&layers) {
        required.extend(op.nodes.iter().map(|id| (*id, layer.order(graph.node(op.op)))));
    }
    let layouts = Layouts::assign(graph, |node| required.get(&node.id()).copied().flatten());

    // Addresses depend on every image's lifetime, so the first pass only finds those.
    let mut arena = Arena::default();
    loop {
        let mut emitter = Emitter::new(graph, &arena.offsets);
        for (position, input) in graph.inputs().enumerate() {
            let to = emitter.place(input.id(), ChannelOrder::First, image_of(input, false)?);
            emitter.emit(Instruction::Load { input: position, to });
        }
        for (op, layer) in ops.iter().zip(&layers) {
            emitter.op = Some(emitter.positions[&op.op]);
            emitter.layer(layer, layouts.order(op.op), fault == Some(&*graph.node(op.op).name))?;
        }
        emitter.op = None;
        for (position, output) in graph.outputs().iter().enumerate() {
            let from = emitter.read(*output, ChannelOrder::First, image_of(graph.node(*output), false)?)?;
            emitter.emit(Instruction::Store { from, output: position });
        }
        if arena.offsets.len() == emitter.lifetimes.len() {
            return Ok((emitter.steps, emitter.dram));
        }
        arena = Arena::plan(&emitter.lifetimes, ALIGNMENT);
        if arena.bytes > IMAGE_MEMORY {
            return Err(format!("its images need {} bytes of SRAM at once", arena.bytes).into());
        }
    }
}

struct Emitter<'a> {
    graph: &'a Graph,
    /// Each call's position among the delegate's ops.
    positions: HashMap<NodeId, usize>,
    /// The op that is being compiled.
    op: Option<usize>,
    steps: Vec<Step>,
    dram: Vec<u8>,
    /// For a value in one order, its position in `lifetimes` and in `addresses`.
    buffers: HashMap<(NodeId, bool), usize>,
    lifetimes: Vec<Lifetime>,
    addresses: &'a [usize],
    /// The buffers that the layer being compiled reads or writes.
    in_use: Vec<usize>,
}

impl<'a> Emitter<'a> {
    fn new(graph: &'a Graph, addresses: &'a [usize]) -> Self {
        let calls = graph.nodes().filter(|node| node.op().is_some());
        Emitter {
            graph,
            positions: calls.map(|node| node.id()).zip(0..).collect(),
            op: None,
            steps: Vec::new(),
            dram: Vec::new(),
            buffers: HashMap::new(),
            lifetimes: Vec::new(),
            addresses,
            in_use: Vec::new(),
        }
    }

    fn emit(&mut self, instruction: Instruction) {
        for buffer in &self.in_use {
            self.lifetimes[*buffer].last = self.steps.len();
        }
        self.steps.push(Step { instruction, op: self.op });
    }

    /// The image with its address, which is new if the value is not in SRAM in this order yet.
    fn place(&mut self, value: NodeId, order: ChannelOrder, image: Image) -> Image {
        let buffer = *self.buffers.entry(self.key(value, order)).or_insert(self.lifetimes.len());
        if buffer == self.lifetimes.len() {
            self.lifetimes.push(Lifetime { bytes: image.bytes(), first: self.steps.len(), last: self.steps.len() });
        }
        self.in_use.push(buffer);
        Image { address: self.addresses.get(buffer).copied().unwrap_or(0), ..image }
    }

    /// An image with one channel or one pixel lies alike in both orders.
    fn key(&self, value: NodeId, order: ChannelOrder) -> (NodeId, bool) {
        let differs =
            image_of(self.graph.node(value), false).is_ok_and(|image| image.channels > 1 && image.pixels() > 1);
        (value, differs && order == ChannelOrder::Last)
    }

    /// Like [`place`](Self::place), for a value that has been computed. It is transposed if it must be.
    fn read(&mut self, value: NodeId, order: ChannelOrder, image: Image) -> Result<Image> {
        if !self.buffers.contains_key(&self.key(value, order)) {
            let to_channels_last = order == ChannelOrder::Last;
            let other = if to_channels_last { ChannelOrder::First } else { ChannelOrder::Last };
            if !self.buffers.contains_key(&self.key(value, other)) {
                return Err(format!("{} is in no layer", self.graph.node(value).describe()).into());
            }
            let shape = image_of(self.graph.node(value), false)?;
            let from = self.place(value, other, shape);
            let to = self.place(value, order, shape);
            self.emit(Instruction::Transpose { from, to, to_channels_last });
        }
        Ok(self.place(value, order, image))
    }

    fn layer(&mut self, layer: &Layer<'_>, order: ChannelOrder, is_faulty: bool) -> Result<()> {
        self.in_use.clear();
        let mut terms = Vec::new();
        for Value { node, image, scale } in &layer.inputs {
            let multiplier = Multiplier::new(scale / layer.output.scale);
            terms.push(Term { image: self.read(*node, order, *image)?, multiplier });
        }
        let output = Output { image: self.place(layer.output.node, order, layer.output.image), bounds: layer.bounds };
        match &layer.kind {
            Kind::Convolution(filter) => self.convolution(layer, filter, &terms, output, is_faulty)?,
            Kind::Sum(_) => self.emit(Instruction::Add { terms, output }),
            &Kind::Pool { window, takes_largest } => {
                let count = if takes_largest { 1 } else { window.size[0] * window.size[1] };
                let multiplier = Multiplier::new(layer.inputs[0].scale / layer.output.scale / count as f64);
                self.emit(Instruction::Pool { input: Term { multiplier, ..terms[0] }, window, takes_largest, output });
            }
        }
        Ok(())
    }

    fn convolution(
        &mut self,
        layer: &Layer<'_>,
        filter: &Filter<'_>,
        terms: &[Term],
        output: Output,
        is_faulty: bool,
    ) -> Result<()> {
        let count = output.image.channels;
        let scales = filter.scales.to_vec::<f64>()?;
        let biases = filter.bias.map_or(Ok(vec![0.0]), |bias| bias.to_vec::<f64>())?;
        let channel = |at: usize| {
            let unit = layer.inputs[0].scale * scales[at % scales.len()];
            let sign = if is_faulty && at == count - 1 { -1.0 } else { 1.0 };
            ((biases[at % biases.len()] / unit).round() as i64, Multiplier::new(sign * unit / layer.output.scale))
        };
        let channels: Vec<(i64, Multiplier)> = (0..count).map(channel).collect();

        let channels_last: Vec<usize> = [0].into_iter().chain(2..filter.weights.shape().len()).chain([1]).collect();
        let weights = filter.weights.with_layout(filter.weights.layout().permuted(&channels_last))?.contiguous()?;
        let weights = weights.as_ref()?.bytes;
        let depth = weights.len() / count;
        let per_tile = WEIGHT_MEMORY / depth;
        for (tile, (weights, channels)) in weights.chunks(per_tile * depth).zip(channels.chunks(per_tile)).enumerate() {
            self.emit(Instruction::Fetch { address: self.dram.len(), bytes: weights.len() });
            self.dram.extend_from_slice(weights);
            self.emit(Instruction::Convolve {
                input: terms[0].image,
                window: filter.window,
                groups: filter.groups,
                first: tile * per_tile,
                channels: channels.to_vec(),
                residual: terms.get(1).copied(),
                output,
            });
        }
        Ok(())
    }
}
