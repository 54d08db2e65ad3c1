//! XNNPACK's graph while it is being built, and its encoding.

use depute_ir::{DType, Dim, Storage, Tensor};
use depute_pte::{Payload, tables};
use hashbrown::HashMap;

use super::Result;
use crate::integers::Steps;
use crate::schema::*;

const BACKEND_ID: &str = "XnnpackBackend";
const HEADER_BYTES: usize = 30;
const ALIGNMENT: usize = 16;

pub type Value = u32;

#[derive(Clone, Copy)]
pub enum Elements {
    Floats(DType),
    Steps(Steps),
    /// int8 with a scale and a zero point for each row.
    ByRows,
}

impl Elements {
    pub fn reads_like(self, other: Elements) -> bool {
        match (self, other) {
            (Elements::Steps(own), Elements::Steps(other)) => own.reads_like(other),
            (Elements::Floats(own), Elements::Floats(other)) => own == other,
            _ => false,
        }
    }

    fn encoded(self) -> (Datatype, Option<XNNQuantParams>) {
        match self {
            Elements::Floats(DType::F16) => (Datatype::F16, None),
            Elements::Floats(_) => (Datatype::F32, None),
            Elements::Steps(Steps { scale, zero_point, .. }) => {
                (Datatype::Int8, Some(XNNQuantParams::PerTensorQuant(PerTensorQuant { scale, zero_point })))
            }
            Elements::ByRows => {
                let by_rows = PerTokenDynamicQuant { num_nonbatch_dims: 1 };
                (Datatype::DynamicInt8, Some(XNNQuantParams::PerTokenDynamicQuant(by_rows)))
            }
        }
    }
}

struct Defined {
    tensor: XNNTensorValue,
    parameters: Option<XNNQuantParams>,
    shape: Vec<Dim>,
    elements: Elements,
}

#[derive(Default)]
pub struct Subgraph {
    values: Vec<Defined>,
    nodes: Vec<XNode>,
    data: Vec<(String, Storage)>,
    data_by_key: HashMap<String, u32>,
    inputs: Vec<Value>,
    outputs: Vec<Value>,
}

impl Subgraph {
    /// A size that varies is only a hint, since the delegate works out all the shapes again in each call.
    pub fn define(&mut self, shape: &[Dim], elements: Elements) -> Value {
        let id = self.values.len() as Value;
        let (datatype, parameters) = elements.encoded();
        let tensor = XNNTensorValue {
            datatype: datatype as i16,
            num_dims: shape.len() as u32,
            dims: shape.iter().map(|size| size.typical() as u32).collect(),
            constant_buffer_idx: 0,
            external_id: NO_VALUE,
            flags: 0,
            id_out: id,
        };
        self.values.push(Defined { tensor, parameters, shape: shape.to_vec(), elements });
        id
    }

    pub fn elements(&self, value: Value) -> Elements {
        self.values[value as usize].elements
    }

    pub fn shape(&self, value: Value) -> Vec<Dim> {
        self.values[value as usize].shape.clone()
    }

    /// Its position among the constant data, where zero stands for none.
    pub fn data(&mut self, bytes: Storage) -> Result<u32> {
        let key = Payload::key_of(&bytes)?;
        Ok(*self.data_by_key.entry(key.clone()).or_insert_with(|| {
            self.data.push((key, bytes));
            self.data.len() as u32
        }))
    }

    pub fn constant(&mut self, tensor: &Tensor, elements: Elements) -> Result<Value> {
        let value = self.define(&tensor.tensor_type().shape, elements);
        self.values[value as usize].tensor.constant_buffer_idx = self.data(tensor.to_storage()?)?;
        Ok(value)
    }

    /// A weight or a bias in integers. Nothing but its product reads it.
    pub fn quantized(
        &mut self,
        shape: &[usize],
        bytes: Storage,
        datatype: Datatype,
        parameters: XNNQuantParams,
    ) -> Result<Value> {
        let value = self.define(&Vec::from_iter(shape.iter().copied().map(Dim::from)), Elements::ByRows);
        let position = self.data(bytes)?;
        let defined = &mut self.values[value as usize];
        defined.tensor.constant_buffer_idx = position;
        defined.tensor.datatype = datatype as i16;
        defined.parameters = Some(parameters);
        Ok(value)
    }

    /// Adds the node that `make` gives for a new value, and returns that value.
    pub fn node(
        &mut self,
        shape: &[Dim],
        elements: Elements,
        clamp: Option<[f64; 2]>,
        make: impl FnOnce(Value) -> XNodeUnion,
    ) -> Value {
        let output = self.define(shape, elements);
        let output_min_max = clamp.map(|[low, high]| OutputMinMax { output_min: low as f32, output_max: high as f32 });
        self.nodes.push(XNode { xnode_union: make(output), debug_handle: (), output_min_max });
        output
    }

    pub fn unary(
        &mut self,
        make: fn(Unary) -> XNodeUnion,
        input_id: Value,
        elements: Elements,
        clamp: Option<[f64; 2]>,
    ) -> Value {
        self.node(&self.shape(input_id), elements, clamp, |output_id| make(Unary { input_id, output_id, flags: 0 }))
    }

    /// At most one size may vary. It is written as zero, which XNNPACK infers.
    pub fn reshape(&mut self, input_id: Value, shape: &[Dim]) -> Value {
        if self.shape(input_id) == shape {
            return input_id;
        }
        let new_shape: Vec<u32> = shape.iter().map(|size| size.as_const().unwrap_or(0) as u32).collect();
        self.node(shape, self.elements(input_id), None, |output_id| {
            XNodeUnion::XNNStaticReshape(XNNStaticReshape {
                num_dims: shape.len() as u32,
                new_shape,
                input_id,
                output_id,
            })
        })
    }

    pub fn transpose(&mut self, input_id: Value, axes: &[usize]) -> Value {
        if axes.is_sorted() {
            return input_id;
        }
        let stored = self.shape(input_id);
        let shape: Vec<Dim> = axes.iter().map(|axis| stored[*axis].clone()).collect();
        let perm = axes.iter().map(|axis| *axis as u32).collect();
        self.node(&shape, self.elements(input_id), None, |output_id| {
            XNodeUnion::XNNStaticTranspose(XNNStaticTranspose {
                num_dims: axes.len() as u32,
                perm,
                input_id,
                output_id,
            })
        })
    }

    /// `position` counts among the delegate's arguments.
    pub fn input(&mut self, position: usize, shape: &[Dim], elements: Elements) -> Value {
        let value = self.define(shape, elements);
        self.expose(value, position, EXTERNAL_INPUT);
        self.inputs.push(value);
        value
    }

    /// A value has one place, so one that is an argument already, or a constant, is copied.
    pub fn output(&mut self, position: usize, mut value: Value) {
        let tensor = &self.values[value as usize].tensor;
        if tensor.flags != 0 || tensor.constant_buffer_idx != 0 {
            value = self.unary(XNodeUnion::XNNCopy, value, self.elements(value), None);
        }
        self.expose(value, position, EXTERNAL_OUTPUT);
        self.outputs.push(value);
    }

    fn expose(&mut self, value: Value, position: usize, flags: u32) {
        let tensor = &mut self.values[value as usize].tensor;
        tensor.external_id = position as u32;
        tensor.flags = flags;
    }

    pub fn finish(self) -> Payload {
        let encode = |Defined { tensor, parameters, .. }| match parameters {
            Some(quant_params) => {
                XValueUnion::XNNQuantizedTensorValue(XNNQuantizedTensorValue { tensor_value: tensor, quant_params })
            }
            None => XValueUnion::XNNTensorValue(tensor),
        };
        let none = ConstantDataOffset { offset: 0, size: 0, named_key: String::new() };
        let named = self.data.iter().map(|(key, bytes)| ConstantDataOffset {
            offset: u64::MAX,
            size: bytes.size() as u64,
            named_key: key.clone(),
        });
        let graph = XNNGraph {
            version: "0".into(),
            xnodes: self.nodes,
            xvalues: self.values.into_iter().map(|value| XValue { xvalue_union: encode(value) }).collect(),
            num_externs: (self.inputs.len() + self.outputs.len()) as u32,
            input_ids: self.inputs,
            output_ids: self.outputs,
            constant_buffer: (),
            mem_buffer_sizes: (),
            constant_data: [none].into_iter().chain(named).collect(),
        };
        let mut payload = Payload::new(BACKEND_ID, with_header(&tables::finish(&graph, IDENTIFIER)));
        payload.named_data = self.data;
        payload
    }
}

/// The header locates the graph, and constants of the delegate's own, of which there are none.
fn with_header(graph: &[u8]) -> Vec<u8> {
    let start = HEADER_BYTES.next_multiple_of(ALIGNMENT);
    let mut bytes = [&[0; 4], &b"XH00"[..], &(HEADER_BYTES as u16).to_le_bytes()].concat();
    bytes
        .extend([start, graph.len(), start + graph.len()].into_iter().flat_map(|number| (number as u32).to_le_bytes()));
    bytes.resize(start, 0);
    bytes.extend(graph);
    bytes
}
