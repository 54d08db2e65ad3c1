//! Matrix and vector products.

use super::join::roll;
use super::{CompositeCall, Table, Term};
use crate::{Dim, args};

pub(super) fn register(table: &mut Table) {
    table.composite("aten.linear.default(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor", |c| {
        let x = c.input();
        let weight = c.tensor("weight");
        match c.optional("bias") {
            Some(bias) if weight.rank() == 2 && bias.rank() == 1 => {
                as_rows(x, |rows| bias.apply("addmm", args![rows, weight.transpose(0, 1)]))
            }
            Some(bias) if weight.rank() == 2 && x.rank() == 2 => bias.apply("addmm", args![x, weight.transpose(0, 1)]),
            Some(bias) => x.matmul(weight.transpose(0, -1)) + bias,
            None => x.matmul(weight.transpose(0, -1)),
        }
    });
    table.composites(
        &[
            "aten.matmul.default(Tensor self, Tensor other) -> Tensor",
            "aten.linalg_matmul.default(Tensor self, Tensor other) -> Tensor",
            "aten.dot.default(Tensor self, Tensor tensor) -> Tensor",
        ],
        |c| matmul(c.input(), c.tensor(if c.has("other") { "other" } else { "tensor" })),
    );
    table.composite("aten.vdot.default(Tensor self, Tensor other) -> Tensor", |c| matmul(c.input(), c.tensor("other")));
    table.composite("aten.mv.default(Tensor self, Tensor vec) -> Tensor", |c| matmul(c.input(), c.tensor("vec")));
    table.composite(
        "aten.addmm.default(Tensor self, Tensor mat1, Tensor mat2, *, Scalar beta=1, Scalar alpha=1) -> Tensor",
        |c| scaled_sum(c, |c| c.call("mm", args![c.tensor("mat1"), c.tensor("mat2")])),
    );
    table.composite(
        "aten.addmv.default(Tensor self, Tensor mat, Tensor vec, *, Scalar beta=1, Scalar alpha=1) -> Tensor",
        |c| scaled_sum(c, |c| matmul(c.tensor("mat"), c.tensor("vec"))),
    );
    table.composite(
        "aten.addr.default(Tensor self, Tensor vec1, Tensor vec2, *, Scalar beta=1, Scalar alpha=1) -> Tensor",
        |c| add_scaled(c, c.tensor("vec1").unsqueeze(1) * c.tensor("vec2")),
    );
    table.composite(
        "aten.baddbmm.default(Tensor self, Tensor batch1, Tensor batch2, *, Scalar beta=1, Scalar alpha=1) -> Tensor",
        |c| scaled_sum(c, |c| c.call("bmm", args![c.tensor("batch1"), c.tensor("batch2")])),
    );
    table.composite(
        "aten.addbmm.default(Tensor self, Tensor batch1, Tensor batch2, *, Scalar beta=1, Scalar alpha=1) -> Tensor",
        |c| {
            scaled_sum(c, |c| {
                c.call("bmm", args![c.tensor("batch1"), c.tensor("batch2")]).sum(&[0], false).to(c.input().dtype())
            })
        },
    );
    table.composites(
        &[
            "aten.outer.default(Tensor self, Tensor vec2) -> Tensor",
            "aten.ger.default(Tensor self, Tensor vec2) -> Tensor",
        ],
        |c| c.input().unsqueeze(1) * c.tensor("vec2"),
    );
    table.composite("aten.inner.default(Tensor self, Tensor other) -> Tensor", |c| {
        match (c.input(), c.tensor("other")) {
            (a, b) if a.rank() == 0 || b.rank() == 0 => a * b,
            (a, b) => tensordot(a, b, &[-1], &[-1]),
        }
    });
    table.composite(
        "aten.tensordot.default(Tensor self, Tensor other, int[] dims_self, int[] dims_other) -> Tensor",
        |c| tensordot(c.input(), c.tensor("other"), &c.ints("dims_self"), &c.ints("dims_other")),
    );
    table.composite("aten.linalg_vecdot.default(Tensor x, Tensor y, *, int dim=-1) -> Tensor", |c| {
        (c.input() * c.tensor("y")).sum(&[c.int("dim")], false)
    });
    table.composites(
        &[
            "aten.linalg_multi_dot.default(Tensor[] tensors) -> Tensor",
            "aten.chain_matmul.default(Tensor[] matrices) -> Tensor",
        ],
        |c| {
            let factors = c.tensors(if c.has("tensors") { "tensors" } else { "matrices" });
            factors.into_iter().reduce(matmul).unwrap_or_else(|| c.invalid("there is nothing to multiply"))
        },
    );
    table.composite(
        "aten.bilinear.default(Tensor input1, Tensor input2, Tensor weight, Tensor? bias=None) -> Tensor",
        |c| {
            let halfway = tensordot(c.input(), c.tensor("weight"), &[-1], &[1]);
            let y = halfway.matmul(c.tensor("input2").unsqueeze(-1)).squeeze(-1).to(c.input().dtype());
            c.optional("bias").map_or(y, |bias| y + bias)
        },
    );
    table.composites(
        &[
            "aten.cross.default(Tensor self, Tensor other, int? dim=None) -> Tensor",
            "aten.linalg_cross.default(Tensor self, Tensor other, *, int dim=-1) -> Tensor",
        ],
        |c| {
            let a = c.input();
            let b = c.tensor("other");
            let axis = if c.has("dim") {
                c.int("dim")
            } else {
                a.shape().iter().position(|size| *size == 3).unwrap_or(0) as i64
            };
            let turned = |x, by: i64| roll(x, axis, &Dim::from(-by));
            turned(a, 1) * turned(b, 2) - turned(a, 2) * turned(b, 1)
        },
    );
    table.composite("aten.kron.default(Tensor self, Tensor other) -> Tensor", |c| {
        let rank = c.input().rank().max(c.tensor("other").rank());
        let [a, b] = [c.input(), c.tensor("other")].map(|x| x.with_rank(rank));
        let sizes = |each: fn(Dim, Dim) -> Vec<Dim>| {
            (0..rank as i64).flat_map(|axis| each(a.size(axis), b.size(axis))).collect::<Vec<_>>()
        };
        (a.view(&sizes(|a, _| vec![a, 1.into()])) * b.view(&sizes(|_, b| vec![1.into(), b])))
            .view(&sizes(|a, b| vec![a * b]))
    });
}

/// `beta * self + alpha * product`, as BLAS computes it: rounded once, and with no product if alpha is zero.
fn scaled_sum<'c>(c: CompositeCall<'c>, product: for<'w> fn(CompositeCall<'w>) -> Term<'w>) -> Term<'c> {
    let skips_product = c.arg("alpha").as_f64() == Some(0.0) && uses_blas(c);
    c.rounding_once(|c| {
        let product = product(c);
        add_scaled(c, if skips_product { c.full(&product.shape(), 0, product.dtype()) } else { product })
    })
}

/// PyTorch has loops of its own for 16-bit floats and for batches of tiny matrices, which always multiply.
fn uses_blas(c: CompositeCall<'_>) -> bool {
    const FEWEST_MULTIPLICATIONS: i64 = 400;
    let is_tiny_batch = c.op().is("aten.baddbmm") && {
        let left = c.tensor("batch1");
        (left.size(1) * left.size(2) * c.tensor("batch2").size(2)).surely_at_most(FEWEST_MULTIPLICATIONS - 1)
    };
    c.input().dtype().arithmetic() == c.input().dtype() && !is_tiny_batch
}

/// `beta * self + alpha * product`. With a beta of zero, `self` is not read, so that its NaNs do not spread.
fn add_scaled<'c>(c: CompositeCall<'c>, product: Term<'c>) -> Term<'c> {
    let scaled = |x: Term<'c>, name| match c.arg(name) {
        factor if factor.as_f64() == Some(1.0) => x,
        factor if x.dtype().is_float() => x * factor,
        // PyTorch converts the factor to the tensors' dtype, which drops a fraction.
        factor => x * c.scalar(factor, x.dtype()),
    };
    if c.arg("beta").as_f64() == Some(0.0) {
        scaled(product, "alpha")
    } else {
        scaled(product, "alpha") + scaled(c.input(), "beta")
    }
}

/// Applies a map of matrices to the last dim of `x`.
fn as_rows<'c>(x: Term<'c>, map: impl FnOnce(Term<'c>) -> Term<'c>) -> Term<'c> {
    let leading = x.sizes(0, x.rank().saturating_sub(1));
    map(x.flatten(0, leading.len())).unflatten(0, &leading)
}

fn matmul<'c>(a: Term<'c>, b: Term<'c>) -> Term<'c> {
    let c = a.c;
    if !c.require(a.rank() > 0 && b.rank() > 0, "a 0-dim tensor is no matrix") {
        return c.failed();
    }
    match (a.rank(), b.rank()) {
        (_, 1) => matmul(a, b.unsqueeze(1)).squeeze(-1),
        (_, 2) => as_rows(a, |rows| c.call("mm", args![rows, b])),
        (1, _) => matmul(a.unsqueeze(0), b).squeeze(-2),
        _ => {
            let batch = c.broadcast(&a.sizes(0, a.rank() - 2), &b.sizes(0, b.rank() - 2));
            let stacked =
                |x: Term<'c>| x.expand(&[&batch[..], &[x.size(-2), x.size(-1)]].concat()).flatten(0, batch.len());
            c.call("bmm", args![stacked(a), stacked(b)]).unflatten(0, &batch)
        }
    }
}

fn tensordot<'c>(mut a: Term<'c>, mut b: Term<'c>, a_axes: &[i64], b_axes: &[i64]) -> Term<'c> {
    a.c.require(a_axes.len() == b_axes.len(), "the two lists of dims differ in length");
    for (&in_a, &in_b) in a_axes.iter().zip(b_axes) {
        // A dim of size one broadcasts, which comes to summing the other side.
        if a.size(in_a) == 1 && b.size(in_b) != 1 {
            b = b.sum(&[in_b], true).to(b.dtype());
        } else if b.size(in_b) == 1 {
            a = a.sum(&[in_a], true).to(a.dtype());
        }
    }
    let arranged = |x: Term<'c>, axes: &[i64]| {
        let summed: Vec<usize> = axes.iter().map(|axis| x.axis(*axis)).collect();
        let free: Vec<usize> = (0..x.rank()).filter(|axis| !summed.contains(axis)).collect();
        let x = x.permute(&[&free[..], &summed].concat());
        (x.flatten(free.len(), usize::MAX).flatten(0, free.len()), x.sizes(0, free.len()))
    };
    let (a, a_free) = arranged(a, a_axes);
    let (b, b_free) = arranged(b, b_axes);
    // PyTorch takes one number by `dot`, which autocast treats differently.
    let is_one_number = a.size(0) == 1 && b.size(0) == 1;
    let product = match is_one_number {
        true => a.flat().apply("dot", args![b.flat()]),
        false => a.apply("mm", args![b.transpose(0, 1)]),
    };
    product.view(&[a_free, b_free].concat())
}
