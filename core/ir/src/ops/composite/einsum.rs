use super::{CompositeCall, Table, Term};
use crate::{Dim, args};

pub(super) fn register(table: &mut Table) {
    table.composite("aten.einsum.default(str equation, Tensor[] tensors, *, int[]? path=None) -> Tensor(a?)", |c| {
        einsum(c).unwrap_or_else(|| c.invalid("the equation does not fit the operands"))
    });
    table.composite(TRILINEAR, trilinear);
}

const TRILINEAR: &str = "aten._trilinear.default(Tensor i1, Tensor i2, Tensor i3, int[] expand1, int[] expand2, \
    int[] expand3, int[] sumdim, int unroll_dim=1) -> Tensor";

/// What `bilinear` is decomposed to. Each operand lacks some of the product's dims, and the result lacks `sumdim`.
fn trilinear(c: CompositeCall<'_>) -> Term<'_> {
    let rank = c.input().rank() + c.ints("expand1").len();
    let subscripts_without = |name: &str| -> String {
        let missing: Vec<i64> = c.ints(name).into_iter().map(|axis| c.wrap(axis, rank)).collect();
        (0..rank as i64).zip('a'..='z').filter(|(axis, _)| !missing.contains(axis)).map(|(_, letter)| letter).collect()
    };
    let operands = ["expand1", "expand2", "expand3"].map(subscripts_without).join(",");
    let equation = format!("{operands}->{}", subscripts_without("sumdim"));
    c.call("einsum", args![&*equation, ["i1", "i2", "i3"].map(|name| c.tensor(name))])
}

/// A letter's code, or for the dims under an ellipsis their distance from its end, negated.
type Label = i64;

struct Labelled<'c> {
    tensor: Term<'c>,
    labels: Vec<Label>,
}

fn labels(subscripts: &str, under_ellipsis: usize) -> Vec<Label> {
    let letters = |text: &str| text.chars().map(|letter| letter as Label).collect::<Vec<_>>();
    match subscripts.split_once("...") {
        Some((before, after)) => [letters(before), (-(under_ellipsis as Label)..0).collect(), letters(after)].concat(),
        None => letters(subscripts),
    }
}

fn einsum(c: CompositeCall<'_>) -> Option<Term<'_>> {
    let equation = c.string("equation").replace(' ', "");
    let (left, right) = equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
    let tensors = c.tensors("tensors");
    let mut operands = Vec::new();
    for (subscripts, &tensor) in left.split(',').zip(&tensors) {
        let labels = labels(subscripts, (tensor.rank() + 3).saturating_sub(subscripts.len()));
        operands.push((labels.len() == tensor.rank()).then_some(Labelled { tensor, labels })?);
    }
    let mut all: Vec<Label> = operands.iter().flat_map(|operand| operand.labels.clone()).collect();
    all.sort_unstable();
    let under_ellipsis = all.first().map_or(0, |lowest| (-lowest).max(0) as usize);
    let once = |label: &Label| *label >= 0 && all.iter().filter(|other| *other == label).count() == 1;
    let implicit = || labels("...", under_ellipsis).into_iter().chain(all.iter().copied().filter(once)).collect();
    let output: Vec<Label> = right.map_or_else(implicit, |subscripts| labels(subscripts, under_ellipsis));

    let mut rest = operands.into_iter().map(Labelled::without_repeats).collect::<Vec<_>>();
    rest.reverse();
    let mut product = rest.pop().filter(|_| left.split(',').count() == tensors.len())?;
    while let Some(next) = rest.pop() {
        product =
            contract(product, next, &|label| output.contains(&label) || rest.iter().any(|later| later.has(label)));
    }
    let product = product.summed(&|label| !output.contains(&label));
    output.iter().all(|label| product.has(*label)).then(|| product.arranged(&[&output]).1)
}

impl<'c> Labelled<'c> {
    fn has(&self, label: Label) -> bool {
        self.labels.contains(&label)
    }

    fn position(&self, label: Label) -> usize {
        self.labels.iter().position(|own| *own == label).unwrap_or(0)
    }

    fn size(&self, label: Label) -> Dim {
        self.tensor.size(self.position(label) as i64)
    }

    fn without_repeats(mut self) -> Self {
        while let Some(second) = (0..self.labels.len()).find(|at| self.position(self.labels[*at]) < *at) {
            let first = self.position(self.labels[second]);
            self.tensor = self.tensor.apply("diagonal", args![0, first, second]);
            let label = self.labels.remove(second);
            self.labels.remove(first);
            self.labels.push(label);
        }
        self
    }

    fn summed(mut self, goes: &dyn Fn(Label) -> bool) -> Self {
        let axes: Vec<i64> = (0..).zip(&self.labels).filter(|(_, label)| goes(**label)).map(|(axis, _)| axis).collect();
        if !axes.is_empty() {
            self.tensor = self.tensor.sum(&axes, false).to(self.tensor.dtype());
        }
        self.labels.retain(|label| !goes(*label));
        self
    }

    /// The dims in the order of `groups`: with each group merged into one dim, and unmerged.
    fn arranged(&self, groups: &[&[Label]]) -> (Term<'c>, Term<'c>) {
        let ordered =
            self.tensor.permute(&groups.concat().iter().map(|label| self.position(*label)).collect::<Vec<_>>());
        let merged = |group: &&[Label]| group.iter().fold(Dim::from(1), |size, label| size * self.size(*label));
        (ordered.view(&groups.iter().map(merged).collect::<Vec<_>>()), ordered)
    }

    fn broadcast_against(&self, other: &Labelled<'c>) -> Self {
        let size = |label: &Label| {
            if self.size(*label) == 1 && other.has(*label) { other.size(*label) } else { self.size(*label) }
        };
        Labelled {
            tensor: self.tensor.expand(&self.labels.iter().map(size).collect::<Vec<_>>()),
            labels: self.labels.clone(),
        }
    }
}

/// One batched matrix product, which sums over the labels that are not `needed` afterwards.
fn contract<'c>(a: Labelled<'c>, b: Labelled<'c>, needed: &dyn Fn(Label) -> bool) -> Labelled<'c> {
    let a = a.summed(&|label| !needed(label) && !b.has(label));
    let b = b.summed(&|label| !needed(label) && !a.has(label));
    let (a, b) = (a.broadcast_against(&b), b.broadcast_against(&a));
    let pick = |from: &Labelled<'c>, test: &dyn Fn(Label) -> bool| {
        from.labels.iter().copied().filter(|label| test(*label)).collect::<Vec<_>>()
    };
    let batch = pick(&a, &|label| b.has(label) && needed(label));
    let summed = pick(&a, &|label| !needed(label));
    let rows = pick(&a, &|label| !b.has(label));
    let columns = pick(&b, &|label| !a.has(label));
    let left = a.arranged(&[&batch, &rows, &summed]).0;
    let right = b.arranged(&[&batch, &summed, &columns]).0;
    let dtype = left.dtype().promote(right.dtype());
    let left = left.to(dtype);
    let right = right.to(dtype);
    let product = match (summed.is_empty(), batch.is_empty()) {
        (true, _) => left * right,
        (_, true) => left.squeeze(0).matmul(right.squeeze(0)),
        _ => left.matmul(right),
    };
    let labels = [batch, rows, columns].concat();
    let shape: Vec<Dim> =
        labels.iter().map(|label| if a.has(*label) { a.size(*label) } else { b.size(*label) }).collect();
    Labelled { tensor: product.view(&shape), labels }
}
