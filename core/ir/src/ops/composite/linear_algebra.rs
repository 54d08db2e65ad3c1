//! What is built on the factorizations: solvers, inverses, determinants, ranks and powers.

use super::{CompositeCall, Table, Term};
use crate::{Arg, DType, Dim, args};

pub(super) fn register(table: &mut Table) {
    register_solvers(table);
    register_determinants(table);
    register_spectra(table);
    table.composites(
        &[
            "aten.linalg_matrix_power.default(Tensor self, int n) -> Tensor",
            "aten.matrix_power.default(Tensor self, int n) -> Tensor",
        ],
        power,
    );
    table.synonym("aten.matrix_exp.default(Tensor self) -> Tensor", "linalg_matrix_exp");
}

fn register_solvers(table: &mut Table) {
    table.composite(
        "aten.linalg_solve_triangular.default(Tensor self, Tensor B, *, bool upper, bool left=True, bool unitriangular=False) -> Tensor",
        |c| match c.flag("left") {
            true => triangular(c.input(), c.tensor("B"), c.flag("upper"), c.flag("unitriangular")),
            false => t(triangular(t(c.input()), t(c.tensor("B")), !c.flag("upper"), c.flag("unitriangular"))),
        },
    );
    table.composite_many(
        "aten.triangular_solve.default(Tensor self, Tensor A, bool upper=True, bool transpose=False, bool unitriangular=False) -> (Tensor solution, Tensor cloned_coefficient)",
        |c| {
            let [a, b] = with_common_batch([c.tensor("A"), c.input()]);
            let system = if c.flag("transpose") { t(a) } else { a };
            vec![triangular(system, b, c.flag("upper") != c.flag("transpose"), c.flag("unitriangular")), a]
        },
    );
    table.composite_many(
        "aten.linalg_lu_factor.default(Tensor A, *, bool pivot=True) -> (Tensor LU, Tensor pivots)",
        |c| c.call_n::<2>("linalg_lu_factor_ex", args![c.input(), c.arg("pivot"), true]).into(),
    );
    table.composite_many(
        "aten.linalg_lu.default(Tensor A, *, bool pivot=True) -> (Tensor P, Tensor L, Tensor U)",
        |c| {
            let [factors, pivots] = c.call_n("linalg_lu_factor_ex", args![c.input(), c.arg("pivot")]);
            c.call_many("lu_unpack", args![factors, pivots])
        },
    );
    table.composite_many(
        "aten.lu_unpack.default(Tensor LU_data, Tensor LU_pivots, bool unpack_data=True, bool unpack_pivots=True) -> (Tensor P, Tensor L, Tensor U)",
        unpack,
    );
    table.composite(
        "aten.linalg_lu_solve.default(Tensor LU, Tensor pivots, Tensor B, *, bool left=True, bool adjoint=False) -> Tensor",
        |c| by_factors(c.input(), c.tensor("pivots"), c.tensor("B"), c.flag("left"), c.flag("adjoint")),
    );
    table.composite("aten.lu_solve.default(Tensor self, Tensor LU_data, Tensor LU_pivots) -> Tensor", |c| {
        by_factors(c.tensor("LU_data"), c.tensor("LU_pivots"), c.input(), true, false)
    });
    table.composite_many(
        "aten._linalg_solve_ex.default(Tensor A, Tensor B, *, bool left=True, bool check_errors=False) -> (Tensor result, Tensor LU, Tensor pivots, Tensor info)",
        |c| solve(c, c.flag("check_errors")).into(),
    );
    table.composite_many(
        "aten.linalg_solve_ex.default(Tensor A, Tensor B, *, bool left=True, bool check_errors=False) -> (Tensor result, Tensor info)",
        |c| {
            let [result, .., info] = solve(c, c.flag("check_errors"));
            vec![result, info]
        },
    );
    table
        .composite("aten.linalg_solve.default(Tensor A, Tensor B, *, bool left=True) -> Tensor", |c| solve(c, true)[0]);
    table.composite_many(
        "aten.linalg_inv_ex.default(Tensor A, *, bool check_errors=False) -> (Tensor inverse, Tensor info)",
        |c| invert(c.input(), c.flag("check_errors")).into(),
    );
    table.composites(
        &["aten.linalg_inv.default(Tensor A) -> Tensor", "aten.inverse.default(Tensor self) -> Tensor"],
        |c| invert(c.input(), true)[0],
    );
    table.composite("aten.linalg_cholesky.default(Tensor self, *, bool upper=False) -> Tensor", |c| {
        c.input().apply("linalg_cholesky_ex", args![c.arg("upper"), true])
    });
    table.composite("aten.cholesky_solve.default(Tensor self, Tensor input2, bool upper=False) -> Tensor", |c| {
        by_cholesky(c.tensor("input2"), c.input(), c.flag("upper"))
    });
    table.composite("aten.cholesky_inverse.default(Tensor self, bool upper=False) -> Tensor", |c| {
        by_cholesky(c.input(), identity(c.input()), c.flag("upper"))
    });
}

fn register_determinants(table: &mut Table) {
    table.composite_many("aten._linalg_det.default(Tensor A) -> (Tensor result, Tensor LU, Tensor pivots)", |c| {
        let [factors, pivots, parity, diagonal] = determinant_parts(c.input());
        vec![diagonal.apply("prod.dim_int", args![-1]) * parity, factors, pivots]
    });
    table
        .composites(&["aten.linalg_det.default(Tensor A) -> Tensor", "aten.det.default(Tensor self) -> Tensor"], |c| {
            c.input().apply("_linalg_det", args![])
        });
    table.composite_many(
        "aten._linalg_slogdet.default(Tensor A) -> (Tensor sign, Tensor logabsdet, Tensor LU, Tensor pivots)",
        |c| {
            let [factors, pivots, parity, diagonal] = determinant_parts(c.input());
            let sign = diagonal.apply("sign", args![]).apply("prod.dim_int", args![-1]) * parity;
            vec![sign, diagonal.abs().log().sum(&[-1], false), factors, pivots]
        },
    );
    table.composites_many(
        &[
            "aten.linalg_slogdet.default(Tensor A) -> (Tensor sign, Tensor logabsdet)",
            "aten.slogdet.default(Tensor self) -> (Tensor sign, Tensor logabsdet)",
        ],
        |c| c.call_n::<2>("_linalg_slogdet", args![c.input()]).into(),
    );
    table.composite("aten.logdet.default(Tensor self) -> Tensor", |c| {
        let [sign, logarithm] = c.call_n("_linalg_slogdet", args![c.input()]);
        sign.lt(0).pick(f64::NAN, logarithm)
    });
}

fn register_spectra(table: &mut Table) {
    table.composite_many(
        "aten.linalg_eigh.default(Tensor self, str UPLO='L') -> (Tensor eigenvalues, Tensor eigenvectors)",
        |c| c.call_many("_linalg_eigh", args![c.input(), c.arg("UPLO")]),
    );
    table.composite("aten.linalg_eigvalsh.default(Tensor self, str UPLO='L') -> Tensor", |c| {
        c.input().apply("_linalg_eigh", args![c.arg("UPLO"), false])
    });
    table.synonym(
        "aten.linalg_svd.default(Tensor A, bool full_matrices=True, *, str? driver=None) -> (Tensor U, Tensor S, Tensor Vh)",
        "_linalg_svd",
    );
    table.composite_many(
        "aten.svd.default(Tensor self, bool some=True, bool compute_uv=True) -> (Tensor U, Tensor S, Tensor V)",
        |c| {
            let [u, values, vh] = c.call_n("_linalg_svd", args![c.input(), !c.flag("some") || !c.flag("compute_uv")]);
            let kept = |vectors| if c.flag("compute_uv") { vectors } else { c.call("zeros_like", args![vectors]) };
            vec![kept(u), values, kept(t(vh))]
        },
    );
    table.composite("aten.linalg_svdvals.default(Tensor A, *, str? driver=None) -> Tensor", |c| {
        singular_values(c.input())
    });
    table.composite("aten.linalg_cond.default(Tensor self, Scalar? p=None) -> Tensor", condition);
    table.composite("aten.linalg_cond.p_str(Tensor self, str p) -> Tensor", condition);
    for (overload, parameters) in [
        ("atol_rtol_tensor", "*, Tensor? atol=None, Tensor? rtol=None"),
        ("atol_rtol_float", "*, float? atol=None, float? rtol=None"),
    ] {
        let signature =
            |first: &str| format!("{overload}(Tensor {first}, {parameters}, bool hermitian=False) -> Tensor");
        table.composite(&format!("aten.linalg_pinv.{}", signature("self")), pseudoinverse);
        let first = if overload.ends_with("tensor") { "input" } else { "self" };
        table.composite(&format!("aten.linalg_matrix_rank.{}", signature(first)), rank);
    }
    table.composites(
        &[
            "aten.linalg_pinv.default(Tensor self, float rcond, bool hermitian=False) -> Tensor",
            "aten.pinverse.default(Tensor self, float rcond=1e-15) -> Tensor",
        ],
        pseudoinverse,
    );
    table.composite_many(
        "aten.linalg_lstsq.default(Tensor self, Tensor b, float? rcond=None, *, str? driver=None) -> (Tensor solution, Tensor residuals, Tensor rank, Tensor singular_values)",
        least_squares,
    );
}

fn t(matrices: Term<'_>) -> Term<'_> {
    matrices.transpose(-2, -1)
}

fn batch_of(matrices: Term<'_>) -> Vec<Dim> {
    matrices.sizes(0, matrices.rank().saturating_sub(2))
}

fn with_common_batch<'c, const N: usize>(all: [Term<'c>; N]) -> [Term<'c>; N] {
    let batch = all.iter().fold(Vec::new(), |batch, own| own.c.broadcast(&batch, &batch_of(*own)));
    all.map(|own| own.expand(&[&batch[..], &[own.size(-2), own.size(-1)]].concat()))
}

/// Of the size of each of some square matrices.
fn identity(like: Term<'_>) -> Term<'_> {
    let numbers = like.c.arange(like.size(-1));
    numbers.unsqueeze(1).eq(numbers).to(like.dtype()).expand(&like.shape())
}

fn triangular<'c>(a: Term<'c>, b: Term<'c>, is_upper: bool, has_unit_diagonal: bool) -> Term<'c> {
    let [a, b] = with_common_batch([a, b]);
    a.apply("depute.solve_triangular", args![b, is_upper, has_unit_diagonal])
}

fn by_cholesky<'c>(factor: Term<'c>, b: Term<'c>, is_upper: bool) -> Term<'c> {
    let lower = if is_upper { t(factor) } else { factor };
    triangular(t(lower), triangular(lower, b, false, false), true, false)
}

/// Solves `A X = B`, or `X A = B`, from the LU factorization of `A` or of its transpose.
fn by_factors<'c>(factors: Term<'c>, pivots: Term<'c>, b: Term<'c>, is_left: bool, transposes: bool) -> Term<'c> {
    if !is_left {
        return t(by_factors(factors, pivots, t(b), true, !transposes));
    }
    let [factors, b] = with_common_batch([factors, b]);
    let order = pivots.apply("depute.pivot_order", args![factors.size(-2)]).unsqueeze(-1).expand(&b.shape());
    if !transposes {
        return triangular(factors, triangular(factors, b.gather(-2, order), false, true), true, false);
    }
    let permuted = triangular(t(factors), triangular(t(factors), b, false, false), true, true);
    permuted.apply("scatter.src", args![-2, order, permuted])
}

/// The factors, the pivots and the code of errors.
fn factorize<'c>(a: Term<'c>, api: Option<&str>) -> [Term<'c>; 3] {
    a.c.require(a.size(-1).may_equal(&a.size(-2)), "the matrix is not square");
    let [factors, pivots, info] = a.c.call_n("linalg_lu_factor_ex", args![a]);
    if let Some(api) = api {
        a.c.call_many("_linalg_check_errors", args![info, api, a.rank() == 2]);
    }
    [factors, pivots, info]
}

/// Whether `b` holds a vector for each matrix of `a`, by PyTorch's rule.
fn is_vector(a: Term<'_>, b: Term<'_>) -> bool {
    b.rank() == 1 || b.rank() + 1 == a.rank() && b.shape()[..] == a.sizes(0, b.rank())[..]
}

fn solve(c: CompositeCall<'_>, checks: bool) -> [Term<'_>; 4] {
    let b = c.tensor("B");
    let [factors, pivots, info] = factorize(c.input(), checks.then_some("torch.linalg.solve"));
    let result = match is_vector(c.input(), b) {
        true => by_factors(factors, pivots, b.unsqueeze(-1), c.flag("left"), false).squeeze(-1),
        false => by_factors(factors, pivots, b, c.flag("left"), false),
    };
    [result, factors, pivots, info]
}

fn invert(a: Term<'_>, checks: bool) -> [Term<'_>; 2] {
    let [factors, pivots, info] = factorize(a, checks.then_some("linalg.inv"));
    [by_factors(factors, pivots, identity(a), true, false), info]
}

fn unpack(c: CompositeCall<'_>) -> Vec<Term<'_>> {
    let factors = c.input();
    let rows = factors.size(-2);
    let least = rows.at_most(factors.size(-1));
    let order = c.tensor("LU_pivots").apply("depute.pivot_order", args![&rows]);
    let numbers = c.arange(rows).unsqueeze(1);
    let permutation = numbers.eq(order.unsqueeze(-2)).to(factors.dtype());
    let lower = numbers.eq(c.arange(&least)).pick(1, factors.slice(-1, 0, &least).apply("tril", args![]));
    let upper = factors.slice(-2, 0, least).apply("triu", args![]);
    let wanted = |flag: &str, result| if c.flag(flag) { result } else { c.full(&[0.into()], 0, factors.dtype()) };
    vec![wanted("unpack_pivots", permutation), wanted("unpack_data", lower), wanted("unpack_data", upper)]
}

/// The factors, the pivots, the sign of their permutation, and the factors' diagonal.
fn determinant_parts(a: Term<'_>) -> [Term<'_>; 4] {
    let [factors, pivots, _] = factorize(a, None);
    let swaps = pivots.ne(a.c.arange(a.size(-1)) + 1).sum(&[-1], false);
    let parity = (swaps.apply("remainder.Scalar", args![2]) * -2 + 1).to(a.dtype());
    [factors, pivots, parity, factors.apply("diagonal", args![0, -2, -1])]
}

/// By repeated squaring.
fn power(c: CompositeCall<'_>) -> Term<'_> {
    let exponent = c.int("n");
    let mut square = if exponent < 0 { invert(c.input(), true)[0] } else { c.input() };
    let mut result = None;
    let mut bits = exponent.unsigned_abs();
    while bits > 0 {
        if bits & 1 == 1 {
            result = Some(result.map_or(square, |earlier: Term<'_>| earlier.matmul(square)));
        }
        bits >>= 1;
        square = if bits > 0 { square.matmul(square) } else { square };
    }
    result.unwrap_or_else(|| identity(c.input()))
}

pub(super) fn singular_values(a: Term<'_>) -> Term<'_> {
    a.c.call_n::<2>("_linalg_svd", args![a, false, false])[1]
}

fn condition(c: CompositeCall<'_>) -> Term<'_> {
    let order = c.arg_or("p", 2);
    if let Some(order) = order.as_f64().filter(|order| order.abs() == 2.0) {
        let values = singular_values(c.input());
        let [greatest, least] = [values.select(-1, 0), values.select(-1, -1)];
        return if order > 0.0 { greatest / least } else { least / greatest };
    }
    let norm = if let Arg::Str(_) = order { "linalg_matrix_norm.str_ord" } else { "linalg_matrix_norm" };
    let [inverse, info] = invert(c.input(), false);
    info.eq(0).pick(c.input().apply(norm, vec![order.clone()]) * inverse.apply(norm, vec![order]), f64::INFINITY)
}

/// The operand, of which only the lower triangle counts if it is said to be symmetric.
fn effective(c: CompositeCall<'_>) -> Term<'_> {
    let a = c.input();
    if c.flag("hermitian") { a.apply("tril", args![]) + t(a.apply("tril", args![-1])) } else { a }
}

/// Which singular values of the operand count as more than zero.
fn significant<'c>(c: CompositeCall<'c>, values: Term<'c>) -> Term<'c> {
    let a = c.input();
    let epsilon = if a.dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
    let given = |name: &str| c.has(name).then(|| c.tensor_as(name, a.dtype()).unsqueeze(-1));
    let absolute = given("atol").unwrap_or_else(|| c.scalar(0, a.dtype()));
    let usual = c.scalar(a.size(-1).at_least(a.size(-2)), a.dtype()) * epsilon;
    let relative = given("rtol").or_else(|| given("rcond")).unwrap_or_else(|| absolute.gt(0).pick(0, usual));
    values.gt(absolute.at_least(relative * values.slice(-1, 0, 1)))
}

fn rank(c: CompositeCall<'_>) -> Term<'_> {
    significant(c, singular_values(effective(c))).sum(&[-1], false)
}

fn pseudoinverse(c: CompositeCall<'_>) -> Term<'_> {
    let [u, values, vh] = c.call_n("_linalg_svd", args![effective(c)]);
    let inverted = significant(c, values).pick(values.reciprocal(), 0);
    (t(vh) * inverted.unsqueeze(-2)).matmul(t(u))
}

/// As PyTorch's default driver on the CPU, which gives neither residuals nor singular values.
fn least_squares(c: CompositeCall<'_>) -> Vec<Term<'_>> {
    if c.has("driver") && c.string("driver") != "gelsy" {
        return vec![c.unsupported("a driver other than `gelsy`")];
    }
    let b = c.tensor("b");
    let solution = match is_vector(c.input(), b) {
        true => pseudoinverse(c).matmul(b.unsqueeze(-1)).squeeze(-1),
        false => pseudoinverse(c).matmul(b),
    };
    let nothing = c.full(&[0.into()], 0, b.dtype());
    vec![solution, nothing, rank(c), nothing]
}
