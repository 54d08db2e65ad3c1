//! cuDNN's descriptors, and the numbers that `cudnn_graph.h` gives to their kinds and attributes.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::sync::Arc;

use super::Dnn;
use crate::Result;
use crate::api::{Handle, call, process};

pub mod kind {
    use std::ffi::c_int;

    pub const CONVOLUTION: c_int = 1;
    pub const ENGINE: c_int = 2;
    pub const ENGINE_CONFIG: c_int = 3;
    pub const HEURISTIC: c_int = 4;
    pub const EXECUTION_PLAN: c_int = 5;
    pub const CONVOLUTION_FORWARD: c_int = 10;
    pub const OPERATION_GRAPH: c_int = 15;
    pub const VARIANT_PACK: c_int = 16;
    pub const TENSOR: c_int = 17;
    pub const ATTENTION_FORWARD: c_int = 41;
}

pub mod attribute {
    use std::ffi::c_int;

    pub const CONVOLUTION_COMPUTE_TYPE: c_int = 100;
    pub const CONVOLUTION_MODE: c_int = 101;
    pub const CONVOLUTION_DILATIONS: c_int = 102;
    pub const CONVOLUTION_STRIDES: c_int = 103;
    pub const CONVOLUTION_POST_PADDINGS: c_int = 104;
    pub const CONVOLUTION_PRE_PADDINGS: c_int = 105;
    pub const CONVOLUTION_SPATIAL_DIMS: c_int = 106;
    pub const HEURISTIC_MODE: c_int = 200;
    pub const HEURISTIC_GRAPH: c_int = 201;
    pub const HEURISTIC_RESULTS: c_int = 202;
    pub const CONFIG_ENGINE: c_int = 300;
    pub const PLAN_HANDLE: c_int = 400;
    pub const PLAN_ENGINE_CONFIG: c_int = 401;
    pub const PLAN_WORKSPACE_SIZE: c_int = 402;
    pub const FORWARD_ALPHA: c_int = 700;
    pub const FORWARD_BETA: c_int = 701;
    pub const GRAPH_HANDLE: c_int = 800;
    pub const GRAPH_OPERATIONS: c_int = 801;
    pub const TENSOR_BYTE_ALIGNMENT: c_int = 900;
    pub const TENSOR_DATA_TYPE: c_int = 901;
    pub const TENSOR_DIMENSIONS: c_int = 902;
    pub const TENSOR_STRIDES: c_int = 903;
    pub const TENSOR_UNIQUE_ID: c_int = 906;
    pub const TENSOR_IS_BY_VALUE: c_int = 908;
    pub const PACK_UNIQUE_IDS: c_int = 1000;
    pub const PACK_DATA_POINTERS: c_int = 1001;
    pub const PACK_WORKSPACE: c_int = 1003;
    pub const ENGINE_NUMERICAL_NOTE: c_int = 1303;
    /// The image, the filters, the result and the convolution.
    pub const FORWARD_PARTS: [c_int; 4] = [704, 703, 705, 702];
    /// The query, the key, the value, the result and the scale.
    pub const ATTENTION_PARTS: [c_int; 5] = [2800, 2801, 2802, 2803, 2805];
}

/// One of cuDNN's types of attribute, whose elements are `T`.
pub struct ValueType<T>(c_int, PhantomData<T>);

pub mod value {
    use std::ffi::c_int;
    use std::marker::PhantomData;

    use depute_runtime::Address;

    use super::{Handle, ValueType};

    pub const HANDLE: ValueType<Handle> = ValueType(0, PhantomData);
    pub const DATA_TYPE: ValueType<c_int> = ValueType(1, PhantomData);
    pub const BOOLEAN: ValueType<bool> = ValueType(2, PhantomData);
    pub const INT64: ValueType<i64> = ValueType(3, PhantomData);
    pub const FLOAT: ValueType<f32> = ValueType(4, PhantomData);
    pub const DOUBLE: ValueType<f64> = ValueType(5, PhantomData);
    pub const POINTER: ValueType<Address> = ValueType(6, PhantomData);
    pub const CONVOLUTION_MODE: ValueType<c_int> = ValueType(7, PhantomData);
    pub const HEURISTIC_MODE: ValueType<c_int> = ValueType(8, PhantomData);
    pub const NUMERICAL_NOTE: ValueType<c_int> = ValueType(11, PhantomData);
    pub const DESCRIPTOR: ValueType<Handle> = ValueType(15, PhantomData);
}

pub struct Descriptor {
    pub dnn: Arc<Dnn>,
    pub handle: Handle,
}

impl Descriptor {
    pub fn new(dnn: &Arc<Dnn>, kind: c_int) -> Result<Descriptor> {
        let mut handle = Handle::NULL;
        // SAFETY: it writes one handle.
        unsafe { call!(dnn.cudnnBackendCreateDescriptor(kind, &mut handle))? };
        Ok(Descriptor { dnn: dnn.clone(), handle })
    }

    pub fn with<T>(self, attribute: c_int, of_type: ValueType<T>, values: &[T]) -> Result<Descriptor> {
        let dnn = &self.dnn;
        let count = values.len() as i64;
        // SAFETY: there are so many values of the type that is named, and cuDNN copies them.
        unsafe {
            call!(dnn.cudnnBackendSetAttribute(self.handle, attribute, of_type.0, count, values.as_ptr().cast()))?
        };
        Ok(self)
    }

    /// Sets each attribute to one of the parts.
    pub fn linked(self, attributes: &[c_int], parts: &[Descriptor]) -> Result<Descriptor> {
        let mut pairs = attributes.iter().zip(parts);
        pairs.try_fold(self, |own, (attribute, part)| own.with(*attribute, value::DESCRIPTOR, &[part.handle]))
    }

    pub fn finalize(self) -> Result<Descriptor> {
        let dnn = &self.dnn;
        // SAFETY: the descriptor is live.
        unsafe { call!(dnn.cudnnBackendFinalize(self.handle))? };
        Ok(self)
    }

    /// Gives how many values it wrote.
    pub fn get<T>(&self, attribute: c_int, of_type: ValueType<T>, values: &mut [T]) -> Result<usize> {
        let dnn = &self.dnn;
        let room = values.len() as i64;
        let mut count = 0;
        let values = values.as_mut_ptr().cast();
        // SAFETY: there is room for so many values of the type that is named.
        unsafe { call!(dnn.cudnnBackendGetAttribute(self.handle, attribute, of_type.0, room, &mut count, values))? };
        Ok(count.clamp(0, room) as usize)
    }

    /// For an attribute that is made of descriptors. cuDNN fills those that it is given.
    pub fn fill(&self, attribute: c_int, parts: &[Descriptor]) -> Result<usize> {
        self.get(attribute, value::DESCRIPTOR, &mut parts.iter().map(|part| part.handle).collect::<Vec<_>>())
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if !process::is_forked() {
            // SAFETY: it was made once, and queued work does not refer to it.
            unsafe { (self.dnn.table.cudnnBackendDestroyDescriptor)(self.handle) };
        }
    }
}
