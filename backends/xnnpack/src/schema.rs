//! The tables of the delegate's `schema.fbs` that are written, and XNNPACK's own constants.

pub const IDENTIFIER: &str = "XN01";
pub const NO_VALUE: u32 = u32::MAX;
pub const MOST_DIMS: usize = 6;

// A value's flags.
pub const EXTERNAL_INPUT: u32 = 1;
pub const EXTERNAL_OUTPUT: u32 = 2;

// A node's flags.
pub const TRANSPOSE_WEIGHTS: u32 = 1;
pub const ALIGN_CORNERS: u32 = 8;
pub const KEEP_DIMS: u32 = 0x40;

/// `XNNDatatype`.
#[derive(Clone, Copy, PartialEq)]
pub enum Datatype {
    F32 = 1,
    F16 = 2,
    Int8 = 3,
    Int32 = 5,
    Int8ByChannel = 6,
    Int32ByChannel = 7,
    Int4ByChannel = 8,
    DynamicInt8 = 9,
    Int4ByGroup = 10,
}

depute_pte::tables! {
    table XNNGraph {
        version: String,
        xnodes: Vec<XNode>,
        xvalues: Vec<XValue>,
        num_externs: u32,
        input_ids: Vec<u32>,
        output_ids: Vec<u32>,
        constant_buffer: (),
        mem_buffer_sizes: (),
        constant_data: Vec<ConstantDataOffset>,
    }
    table ConstantDataOffset { offset: u64, size: u64, named_key: String }

    table XValue { xvalue_union: XValueUnion }
    table XNNTensorValue {
        datatype: i16,
        num_dims: u32,
        dims: Vec<u32>,
        constant_buffer_idx: u32,
        external_id: u32,
        flags: u32,
        id_out: u32,
    }
    table XNNQuantizedTensorValue { tensor_value: XNNTensorValue, quant_params: XNNQuantParams }
    table PerTensorQuant { scale: f32, zero_point: i32 }
    table PerChannelQuant { scale: Vec<f32>, channel_dim: i32, scale_buffer_idx: u32, num_scales: u32 }
    table PerChannelGroupQuant {
        scale: Vec<f32>,
        channel_dim: i32,
        group_size: i32,
        scale_bf16: (),
        scale_buffer_idx: u32,
        num_scales: u32,
    }
    table PerTokenDynamicQuant { num_nonbatch_dims: i32 }

    table XNode { xnode_union: XNodeUnion, debug_handle: (), output_min_max: Option<OutputMinMax> }
    table OutputMinMax { output_min: f32, output_max: f32 }
    table Unary { input_id: u32, output_id: u32, flags: u32 }
    table Binary { input1_id: u32, input2_id: u32, output_id: u32 }
    table XNNELU { alpha: f32, input_id: u32, output_id: u32 }
    table XNNLeakyReLU { negative_slope: f32, input_id: u32, output_id: u32 }
    table XNNFullyConnected { input1_id: u32, filter_id: u32, bias_id: u32, output_id: u32, flags: u32 }
    table Convolution {
        padding_top: u32,
        padding_right: u32,
        padding_bottom: u32,
        padding_left: u32,
        kernel_height: u32,
        kernel_width: u32,
        subsampling_height: u32,
        subsampling_width: u32,
        dilation_height: u32,
        dilation_width: u32,
        group_input_channels: u32,
        group_output_channels: u32,
        groups: u32,
        adjustment_height: u32,
        adjustment_width: u32,
        input1_id: u32,
        filter_id: u32,
        bias_id: u32,
        output_id: u32,
    }
    table Pooling {
        padding_top: u32,
        padding_right: u32,
        padding_bottom: u32,
        padding_left: u32,
        pooling_height: u32,
        pooling_width: u32,
        stride_height: u32,
        stride_width: u32,
        dilation_height: u32,
        dilation_width: u32,
        input_id: u32,
        output_id: u32,
    }
    table XNNStaticResizeBilinear2D { new_height: u32, new_width: u32, input_id: u32, output_id: u32, flags: u32 }
    table XNNStaticTranspose { num_dims: u32, perm: Vec<u32>, input_id: u32, output_id: u32 }
    table XNNStaticReshape { num_dims: u32, new_shape: Vec<u32>, input_id: u32, output_id: u32 }
    table XNNStaticSlice { num_dims: u32, offsets: Vec<u32>, sizes: Vec<u32>, input_id: u32, output_id: u32 }
    table XNNStaticConstantPad {
        pre_paddings: Vec<u32>,
        post_paddings: Vec<u32>,
        padding_value: f32,
        input_id: u32,
        output_id: u32,
    }
    table Concatenation { axis: u32, input1_id: u32, input2_id: u32, input3_id: u32, input4_id: u32, output_id: u32 }

    union XValueUnion { 1 XNNTensorValue(XNNTensorValue), 2 XNNQuantizedTensorValue(XNNQuantizedTensorValue) }
    union XNNQuantParams {
        1 PerChannelQuant(PerChannelQuant),
        2 PerTensorQuant(PerTensorQuant),
        3 PerTokenDynamicQuant(PerTokenDynamicQuant),
        4 PerChannelGroupQuant(PerChannelGroupQuant),
    }
    union XNodeUnion {
        1 XNNAdd(Binary),
        2 XNNFullyConnected(XNNFullyConnected),
        3 XNNSoftmax(Unary),
        4 XNNSigmoid(Unary),
        5 XNNStaticTranspose(XNNStaticTranspose),
        6 XNNClamp(Unary),
        7 XNNConv2d(Convolution),
        8 XNNDiv(Binary),
        9 XNNStaticResizeBilinear2D(XNNStaticResizeBilinear2D),
        10 XNNStaticConstantPad(XNNStaticConstantPad),
        11 XNNAvgPooling2d(Pooling),
        13 XNNDepthwiseConv2d(Convolution),
        14 XNNMaxPooling2d(Pooling),
        15 XNNMultiply(Binary),
        16 XNNSubtract(Binary),
        17 XNNFloor(Unary),
        18 XNNConvert(Unary),
        19 XNNGlobalAvgPooling2d(Unary),
        20 XNNStaticReshape(XNNStaticReshape),
        22 XNNSquareRoot(Unary),
        23 XNNCeiling(Unary),
        24 XNNHardswish(Unary),
        25 XNNLeakyReLU(XNNLeakyReLU),
        27 XNNNegate(Unary),
        28 XNNSquare(Unary),
        29 XNNELU(XNNELU),
        30 XNNAbs(Unary),
        32 XNNConcatenate2(Concatenation),
        33 XNNConcatenate3(Concatenation),
        34 XNNConcatenate4(Concatenation),
        35 XNNStaticSlice(XNNStaticSlice),
        37 XNNBatchMatrixMultiply(Binary),
        39 XNNConvTranspose2d(Convolution),
        42 XNNGelu(Unary),
        43 XNNTanh(Unary),
        46 XNNCopy(Unary),
        48 XNNApproxGelu(Unary),
    }
}
