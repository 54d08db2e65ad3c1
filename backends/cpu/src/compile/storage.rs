//! Decides in what form each weight is stored, so that an artifact holds it once.

use depute_ir::{Graph, NodeKind, NodeView, Sharing, Tensor};
use hashbrown::{HashMap, HashSet};

/// What may be done to a weight that a product reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Freedom {
    /// Others need its bytes as they are, so it is packed only when it is loaded.
    None,
    /// Others pack it in the same way.
    Pack,
    /// Nothing else reads it.
    PackAndScale,
}

pub struct WeightUses {
    /// By storage, for those that are shared with what is outside the region.
    outside: HashMap<String, Sharing>,
    /// By stretch of storage, the form in which each reader inside the region would store it.
    inside: HashMap<String, Vec<String>>,
    /// The right-hand matrices, transposed, which is how an embedding that is tied to one sees it.
    tables: HashSet<String>,
}

fn transposed(matrix: &Tensor) -> Option<Tensor> {
    matrix.with_layout(matrix.layout().permuted(&[1, 0])).ok()
}

pub fn constant_argument<'a>(node: NodeView<'a>, name: &str) -> Option<&'a Tensor> {
    node.sibling(node.args()?.operand(name).ok()?).node().as_constant()
}

/// The constant on the right of a matrix product that the tuned kernels serve.
pub fn right_matrix(node: NodeView<'_>) -> Option<&Tensor> {
    constant_argument(node, "mat2").filter(|_| (node.is("aten.mm") || node.is("aten.addmm")) && super::is_tuned(node))
}

/// The constant matrices by which a node multiplies groups of rows.
pub fn expert_matrices(node: NodeView<'_>) -> Option<&Tensor> {
    let has_groups_of_rows = node.is("aten._grouped_mm") && node.args()?.has("offs");
    constant_argument(node, "mat2").filter(|matrices| has_groups_of_rows && matrices.layout().numel() > 0)
}

/// The constant matrix that a node takes rows from.
pub fn looked_up_table(node: NodeView<'_>) -> Option<&Tensor> {
    let takes_rows = node.is("aten.index_select") && node.args()?.axis("dim", 2).ok() == Some(0);
    constant_argument(node, "self").filter(|table| takes_rows && table.shape().len() == 2)
}

impl WeightUses {
    /// `graph` is what has become of `region`.
    pub fn of(region: &Graph, graph: &Graph) -> WeightUses {
        let mut outside: HashMap<String, Sharing> = HashMap::new();
        for node in region.nodes() {
            if let NodeKind::Constant(weight) = &node.kind {
                let known = outside.entry(weight.tensor.storage().key()).or_default();
                *known = weight.sharing.max(*known);
            }
        }
        let tables = graph.nodes().filter_map(right_matrix).filter_map(transposed).map(|table| table.identity());
        let mut uses = WeightUses { outside, inside: HashMap::new(), tables: tables.collect() };
        for reader in graph.nodes() {
            for constant in reader.inputs().filter_map(|input| input.node().as_constant()) {
                let form = uses.form(reader, constant);
                uses.inside.entry(constant.stretch()).or_default().push(form);
            }
        }
        uses
    }

    /// Equal for readers that would store the same bytes.
    fn form(&self, reader: NodeView<'_>, constant: &Tensor) -> String {
        let is_argument = |found: Option<&Tensor>| found.is_some_and(|found| std::ptr::eq(found, constant));
        if is_argument(right_matrix(reader)) {
            transposed(constant).map(|table| table.identity()).unwrap_or_default()
        } else if is_argument(self.tied_table(reader))
            || is_argument(expert_matrices(reader))
            || reader.is("aten.convolution")
        {
            constant.identity()
        } else {
            String::new()
        }
    }

    /// The table of a lookup of rows, if a product reads it as well.
    pub fn tied_table<'a>(&self, node: NodeView<'a>) -> Option<&'a Tensor> {
        looked_up_table(node).filter(|table| self.tables.contains(&table.identity()))
    }

    pub fn freedom(&self, weight: &Tensor) -> Freedom {
        let outside = match self.outside.get(&weight.storage().key()) {
            None | Some(Sharing::None) => Freedom::PackAndScale,
            Some(Sharing::Alike) => Freedom::Pack,
            Some(_) => Freedom::None,
        };
        let inside = match self.inside.get(&weight.stretch()).map(Vec::as_slice) {
            None | Some([_]) => Freedom::PackAndScale,
            Some(forms) if forms.windows(2).all(|pair| pair[0] == pair[1]) => Freedom::Pack,
            Some(_) => Freedom::None,
        };
        outside.min(inside)
    }
}
