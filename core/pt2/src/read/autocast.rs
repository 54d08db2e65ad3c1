//! An export marks an autocast block, but leaves out the casts that PyTorch makes in it. These are PyTorch's rules.

use std::sync::Arc;

use depute_ir::ops::Args;
use depute_ir::{Cast, CastRule, DType};

/// Ops that run in the block's own dtype, on every device.
const NARROWED: &str = "_convolution addbmm addmm baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d \
    conv_transpose3d linalg_vecdot linear matmul mm prelu scaled_dot_product_attention";
const NARROWED_ON_CPU: &str = "_native_multi_head_attention lstm";
const NARROWED_ON_CUDA: &str = "addmv addr chain_matmul convolution einsum gru gru_cell linalg_multi_dot lstm \
    lstm_cell mv rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell";

/// Ops that run in f32, on every device.
const WIDENED: &str = "binary_cross_entropy_with_logits cdist cosine_embedding_loss hinge_embedding_loss huber_loss \
    kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss nll_loss nll_loss2d \
    nll_loss_nd poisson_nll_loss prod smooth_l1_loss soft_margin_loss triplet_margin_loss cross_entropy_loss";
const WIDENED_ON_CPU: &str = "adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d binary_cross_entropy grid_sampler \
    grid_sampler_2d grid_sampler_3d max_pool3d max_unpool2d max_unpool3d nanquantile quantile reflection_pad1d \
    reflection_pad2d replication_pad1d replication_pad2d replication_pad3d trace";
const WIDENED_ON_CUDA: &str = "acos asin cosh cosine_similarity cumprod cumsum dist exp expm1 frobenius_norm \
    group_norm layer_norm linalg_matrix_norm linalg_vector_norm log log10 log1p log2 log_softmax logsumexp \
    native_layer_norm norm pdist pow reciprocal renorm rms_norm rsqrt sinh softmax softplus sum tan";

/// Ops whose operands are brought to the widest among them.
const PROMOTED_ON_CPU: &str = "index_copy";
const PROMOTED_ON_CUDA: &str = "bilinear dot grid_sampler index_put scatter_add tensordot vdot";

/// Ops with no rule of their own that call ops which have one.
const MADE_OF_OTHERS: &str = "affine_grid_generator bilinear chain_matmul einsum gru gru_cell inner \
    linalg_matmul linalg_multi_dot lstm_cell pad rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell tensordot";

/// An enabled block.
#[derive(Clone)]
pub(super) struct Autocast {
    pub device: String,
    pub dtype: DType,
}

impl Autocast {
    pub fn rule(&self) -> CastRule {
        let block = self.clone();
        Arc::new(move |args| block.cast_for(args))
    }

    fn cast_for(&self, args: &Args<'_>) -> Option<Cast> {
        let name = args.op().family().strip_prefix("aten.")?;
        let listed = |list: &str| list.split_whitespace().any(|op| op == name);
        let is_cpu = self.device == "cpu";
        let listed_here = |on_cpu: &str, on_cuda: &str| listed(if is_cpu { on_cpu } else { on_cuda });
        if is_cpu && is_lstm_with_projection(args) {
            Some(Cast::InParts)
        } else if listed(NARROWED) || listed_here(NARROWED_ON_CPU, NARROWED_ON_CUDA) {
            Some(Cast::To(self.dtype))
        } else if listed(WIDENED)
            || listed_here(WIDENED_ON_CPU, WIDENED_ON_CUDA)
            || !is_cpu && name.contains("upsample")
        {
            Some(Cast::To(DType::F32))
        } else if listed_here(PROMOTED_ON_CPU, PROMOTED_ON_CUDA) {
            Some(Cast::ToWidest)
        } else {
            listed(MADE_OF_OTHERS).then_some(Cast::InParts)
        }
    }
}

/// It has no kernel of its own on the CPU, as other LSTMs do.
fn is_lstm_with_projection(args: &Args<'_>) -> bool {
    let states = if args.op().is("aten.lstm") { args.tensors("hx").unwrap_or_default() } else { Vec::new() };
    matches!(states[..], [hidden, memory] if hidden.shape.last() != memory.shape.last())
}
