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

    /// Whether every `count` neighbours along the last dim can be loaded as one pack.
    pub fn has_packs_of(&self, count: usize) -> bool {
        let Layout { shape, strides, offset } = &self.layout;
        let Some((last, outer)) = strides.split_last() else { return false };
        let moving = outer.iter().zip(shape).filter(|(_, size)| **size != 1).map(|(stride, _)| stride);
        *last == 1 && moving.chain([offset, &shape[outer.len()]]).all(|dim| dim.modulo(count) == 0)
    }

    /// Its offset, sizes and strides, as the plan has them for cuDNN.
    pub fn description(&self) -> Vec<Dim> {
        [std::slice::from_ref(&self.layout.offset), self.shape(), &self.layout.strides].concat()
    }

    /// A 0-dim tensor as one of a single element, so that it has a dim to work along.
    pub fn with_a_dim(&self) -> SymbolicTensor {
        if self.rank() == 0 { self.broadcast_to(&[1.into()]) } else { self.clone() }
    }
}
