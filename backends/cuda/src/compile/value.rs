use depute_ir::{DType, Dim, Layout, NodeId};

/// A tensor in one of the plan's buffers.
#[derive(Clone, Debug)]
pub struct SymbolicTensor {
    pub buffer: NodeId,
    pub dtype: DType,
    pub layout: Layout,
}

impl SymbolicTensor {
    pub fn shape(&self) -> &[Dim] {
        &self.layout.shape
    }

    pub fn rank(&self) -> usize {
        self.layout.shape.len()
    }

    pub fn with_layout(&self, layout: Layout) -> SymbolicTensor {
        SymbolicTensor { layout, ..*self }
    }

    /// The given dims, in the given order.
    pub fn permuted(&self, axes: &[usize]) -> SymbolicTensor {
        let pick = |dims: &[Dim]| axes.iter().map(|axis| dims[*axis].clone()).collect();
        self.with_layout(Layout {
            shape: pick(self.shape()),
            strides: pick(&self.layout.strides),
            offset: self.layout.offset.clone(),
        })
    }

    /// The value repeated to fill `shape`. A size that only may be 1 gets a stride that is 0 if it is.
    pub fn broadcast_to(&self, shape: &[Dim]) -> SymbolicTensor {
        let mut strides = vec![Dim::from(0); shape.len()];
        for ((stride, wanted), (size, own)) in
            strides.iter_mut().zip(shape).rev().zip(self.shape().iter().zip(&self.layout.strides).rev())
        {
            *stride = if size == wanted { own.clone() } else { own * (Dim::from(1) - size.equals(1)) };
        }
        self.with_layout(Layout { shape: shape.to_vec(), strides, offset: self.layout.offset.clone() })
    }

    /// A 0-dim tensor as one of a single element, so that it has a dim to work along.
    pub fn with_a_dim(&self) -> SymbolicTensor {
        if self.rank() == 0 { self.broadcast_to(&[1.into()]) } else { self.clone() }
    }
}
