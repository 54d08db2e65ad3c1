//! An export marks an autocast block, but leaves out the casts that PyTorch makes in it. These are PyTorch's rules.

use depute_ir::DType;

/// Ops that run in the block's own dtype, on every device.
const NARROWED: &str = "_convolution addbmm addmm baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d \
    conv_transpose3d linalg_vecdot linear matmul mm prelu scaled_dot_product_attention";
const NARROWED_ON_CUDA: &str = "addmv addr chain_matmul convolution einsum gru_cell linalg_multi_dot lstm_cell mv \
    rnn_relu_cell rnn_tanh_cell";

/// Ops that run in f32, on every device.
const WIDENED: &str = "binary_cross_entropy_with_logits cdist cosine_embedding_loss hinge_embedding_loss huber_loss \
    kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss nll_loss nll_loss2d \
    nll_loss_nd poisson_nll_loss prod smooth_l1_loss soft_margin_loss triplet_margin_loss cross_entropy_loss";
const WIDENED_ON_CPU: &str = "adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d binary_cross_entropy grid_sampler \
    grid_sampler_2d grid_sampler_3d max_pool3d max_unpool2d max_unpool3d nanquantile quantile reflection_pad1d \
    reflection_pad2d replication_pad1d replication_pad2d replication_pad3d trace";
const WIDENED_ON_CUDA: &str = "acos asin cosh cosine_similarity cumprod cumsum dist exp expm1 frobenius_norm group_norm \
    layer_norm linalg_matrix_norm linalg_vector_norm log log10 log1p log2 log_softmax logsumexp native_layer_norm norm \
    pdist pow reciprocal renorm rms_norm rsqrt sinh softmax softplus sum tan";

/// An enabled block.
#[derive(Clone)]
pub(super) struct Autocast {
    pub device: String,
    pub dtype: DType,
}

impl Autocast {
    /// The dtype to which the float operands of `target` are cast, if they are.
    pub fn dtype_for(&self, target: &str) -> Option<DType> {
        let name = target.strip_prefix("aten.")?.split('.').next()?;
        let listed = |list: &str| list.split_whitespace().any(|op| op == name);
        let (narrowed, widened) = match self.device.as_str() {
            "cpu" => (false, listed(WIDENED_ON_CPU)),
            _ => (listed(NARROWED_ON_CUDA), listed(WIDENED_ON_CUDA) || name.contains("upsample")),
        };
        if narrowed || listed(NARROWED) { Some(self.dtype) } else { (widened || listed(WIDENED)).then_some(DType::F32) }
    }
}
