//! The tables of ExecuTorch's `program.fbs` that are written. An enum is declared as its integer.

use depute_ir::DType;

pub const IDENTIFIER: &str = "ET12";
/// `TensorShapeDynamism`: sizes vary up to those that are stored.
pub const DYNAMIC_BOUND: i8 = 1;
/// `DataLocation`.
pub const IN_SEGMENT: i8 = 1;

crate::tables! {
    table Program {
        version: u32,
        execution_plan: Vec<ExecutionPlan>,
        constant_buffer: [(); 0],
        backend_delegate_data: [(); 0],
        segments: Vec<DataSegment>,
        constant_segment: SubsegmentOffsets,
        mutable_data_segments: Vec<SubsegmentOffsets>,
        named_data: Vec<NamedData>,
    }
    table DataSegment { offset: u64, size: u64 }
    table SubsegmentOffsets { segment_index: u32, offsets: Vec<u64> }
    table NamedData { key: String, segment_index: u32 }
    table ExecutionPlan {
        name: String,
        container_meta_type: ContainerMetadata,
        values: Vec<EValue>,
        inputs: Vec<i32>,
        outputs: Vec<i32>,
        chains: Vec<Chain>,
        operators: Vec<Operator>,
        delegates: Vec<BackendDelegate>,
        non_const_buffer_sizes: Vec<i64>,
    }
    table ContainerMetadata { encoded_inp_str: String, encoded_out_str: String }
    table Chain { inputs: Vec<i32>, outputs: Vec<i32>, instructions: Vec<Instruction> }
    table Operator { name: String, overload: String }
    table BackendDelegate { id: String, processed: BackendDelegateDataReference, compile_specs: Vec<CompileSpec> }
    table BackendDelegateDataReference { location: i8, index: u32 }
    table CompileSpec { key: String, value: Vec<u8> }

    table EValue { val: KernelTypes }
    table Null {}
    table Int { int_val: i64 }
    table Bool { bool_val: bool }
    table Double { double_val: f64 }
    table Tensor {
        scalar_type: i8,
        storage_offset: (),
        sizes: Vec<i32>,
        dim_order: Vec<u8>,
        requires_grad: (),
        data_buffer_idx: u32,
        allocation_info: Option<AllocationDetails>,
        layout: (),
        shape_dynamism: i8,
        extra_tensor_info: Option<ExtraTensorInfo>,
    }
    table AllocationDetails { memory_id: u32, memory_offset_low: u32, memory_offset_high: u32 }
    table ExtraTensorInfo { mutable_data_segments_idx: (), fully_qualified_name: String }
    table Text { string_val: String }
    table IntList { items: Vec<i64> }
    table DoubleList { items: Vec<f64> }
    table TensorList { items: Vec<i32> }
    table OptionalTensorList { items: Vec<i32> }

    table Instruction { instr_args: InstructionArguments }
    table KernelCall { op_index: i32, args: Vec<i32> }
    table DelegateCall { delegate_index: i32, args: Vec<i32> }
    table JumpFalseCall { cond_value_index: i32, destination_instruction: i32 }

    union KernelTypes {
        1 Null(Null),
        2 Int(Int),
        3 Bool(Bool),
        4 Double(Double),
        5 Tensor(Tensor),
        6 String(Text),
        7 IntList(IntList),
        8 DoubleList(DoubleList),
        10 TensorList(TensorList),
        11 OptionalTensorList(OptionalTensorList),
    }
    union InstructionArguments {
        1 KernelCall(KernelCall),
        2 DelegateCall(DelegateCall),
        4 JumpFalseCall(JumpFalseCall),
    }
}

/// `ScalarType`, for the dtypes that the runtime's kernels take.
pub fn scalar_type(dtype: DType) -> Option<i8> {
    Some(match dtype {
        DType::U8 => 0,
        DType::I8 => 1,
        DType::I16 => 2,
        DType::I32 => 3,
        DType::I64 => 4,
        DType::F16 => 5,
        DType::F32 => 6,
        DType::F64 => 7,
        DType::Bool => 11,
        DType::BF16 => 15,
        _ => return None,
    })
}
