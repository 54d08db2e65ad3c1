//! Factorizations of each matrix of a batch. They compute in f64, and unlike other kernels they allocate.

use depute_numerics::matrix::{Lu, Matrix, Svd};

use super::{Args, Kernel, Table, kernel};
use crate::error::{ensure, invalid, unsupported};
use crate::graph::val::shapes_may_equal;
use crate::{DType, Dim, Result, TensorMut, TensorRef, TensorType, Val};

pub(super) fn register(table: &mut Table) {
    table.primitive(
        "aten.linalg_lu_factor_ex.default(Tensor A, *, bool pivot=True, bool check_errors=False) -> (Tensor LU, Tensor pivots, Tensor info)",
        lu_shape,
        lu,
    );
    table.primitive(
        "aten.linalg_cholesky_ex.default(Tensor self, *, bool upper=False, bool check_errors=False) -> (Tensor L, Tensor info)",
        cholesky_shape,
        cholesky,
    );
    table.primitive("aten.linalg_qr.default(Tensor A, str mode='reduced') -> (Tensor Q, Tensor R)", qr_shape, qr);
    table.primitive(
        "aten._linalg_eigh.default(Tensor A, str UPLO='L', bool compute_v=True) -> (Tensor eigenvalues, Tensor eigenvectors)",
        eigh_shape,
        eigh,
    );
    table.primitive(
        "aten._linalg_svd.default(Tensor A, bool full_matrices=False, bool compute_uv=True, *, str? driver=None) -> (Tensor U, Tensor S, Tensor Vh)",
        svd_shape,
        svd,
    );
    table.primitive(
        "aten.linalg_matrix_exp.default(Tensor self) -> Tensor",
        |args| Ok(Batch::square(args)?.source.clone().into()),
        exponential,
    );
    table.primitive(
        "depute.solve_triangular.default(Tensor A, Tensor B, bool upper, bool unitriangular) -> Tensor",
        solve_shape,
        solve,
    );
    table.primitive("depute.pivot_order.default(Tensor pivots, SymInt rows) -> Tensor", order_shape, pivot_order);
    table.primitive(
        "aten._linalg_check_errors.default(Tensor info, str api_name, *, bool is_matrix) -> ()",
        |_| Ok([].into()),
        check_errors,
    );
}

/// The type of an op's first operand, as matrices.
struct Batch<'a> {
    source: &'a TensorType,
    leading: &'a [Dim],
    rows: &'a Dim,
    columns: &'a Dim,
}

impl<'a> Batch<'a> {
    fn of(args: &Args<'a>) -> Result<Batch<'a>> {
        let source = args.tensor(if args.has("A") { "A" } else { "self" })?;
        let [leading @ .., rows, columns] = &source.shape[..] else { return Err(invalid!("{source} is no matrix")) };
        ensure!(source.dtype.is_float(), "a matrix of {} cannot be factorized", source.dtype);
        Ok(Batch { source, leading, rows, columns })
    }

    fn square(args: &Args<'a>) -> Result<Batch<'a>> {
        let batch = Batch::of(args)?;
        ensure!(batch.rows.may_equal(batch.columns), "{} is not square", batch.source);
        Ok(batch)
    }

    fn least_side(&self) -> Dim {
        self.rows.at_most(self.columns)
    }

    fn floats(&self, sizes: &[&Dim]) -> TensorType {
        TensorType::new(self.source.dtype, self.leading.iter().chain(sizes.iter().copied()))
    }

    fn integers(&self, sizes: &[&Dim]) -> TensorType {
        self.floats(sizes).with_dtype(DType::I32)
    }

    /// What stands for a result that was not asked for.
    fn nothing(&self) -> TensorType {
        TensorType::new(self.source.dtype, [0])
    }
}

/// The results of one matrix of a batch.
struct Results<'r, 't> {
    outputs: &'r mut [TensorMut<'t>],
    position: usize,
}

impl Results<'_, '_> {
    fn put(&mut self, output: usize, values: Vec<f64>) {
        let start = self.position * values.len();
        values.into_iter().zip(start..).for_each(|(value, at)| self.outputs[output].set(at, value));
    }

    /// LAPACK's code: zero, or else a position that counts from one.
    fn put_info(&mut self, output: usize, info: usize) {
        self.put(output, vec![info as f64]);
    }
}

fn matrix_of(batch: TensorRef<'_>, position: usize) -> Matrix {
    let [rows, columns] = [2, 1].map(|from_end| batch.shape[batch.shape.len() - from_end]);
    Matrix::from_fn(rows, columns, &|at| batch.get(position * rows * columns + at))
}

fn each_matrix(
    factorize: impl Fn(Matrix, &[TensorRef<'_>], &mut Results<'_, '_>) -> Result<()> + Send + 'static,
) -> Result<Kernel> {
    kernel(move |inputs, outputs| {
        let count = inputs[0].shape.iter().rev().skip(2).product();
        (0..count).try_for_each(|position| {
            factorize(matrix_of(inputs[0], position), inputs, &mut Results { outputs, position })
        })
    })
}

/// The error of the PyTorch function `api` for a code that is not zero.
fn check_info(api: &str, info: i64) -> Result<()> {
    match api {
        _ if info == 0 => Ok(()),
        _ if api.contains("cholesky") => {
            Err(invalid!("{api}: the input is not positive-definite, since its leading minor of order {info} is not"))
        }
        _ => Err(invalid!(
            "{api}: the input matrix is singular, since the diagonal element {info} of its factor is zero"
        )),
    }
}

fn check_errors(args: &Args<'_>) -> Result<Kernel> {
    let api = args.string("api_name").unwrap_or_default().to_owned();
    kernel(move |inputs, _| (0..inputs[0].numel()).try_for_each(|at| check_info(&api, inputs[0].get(at))))
}

fn lu_shape(args: &Args<'_>) -> Result<Val> {
    if !args.flag("pivot")? {
        return Err(unsupported!("LU without pivoting is not supported"));
    }
    let batch = Batch::of(args)?;
    Ok([batch.source.clone(), batch.integers(&[&batch.least_side()]), batch.integers(&[])].into())
}

fn lu(args: &Args<'_>) -> Result<Kernel> {
    let checks = args.flag("check_errors")?;
    each_matrix(move |matrix, _, results| {
        let Lu { factors, swaps } = matrix.lu();
        let info = factors.first_zero_pivot().map_or(0, |at| at + 1);
        results.put(0, factors.to_vec());
        results.put(1, swaps.into_iter().map(|row| row as f64 + 1.0).collect());
        results.put_info(2, info);
        if checks { check_info("linalg.lu_factor", info as i64) } else { Ok(()) }
    })
}

fn cholesky_shape(args: &Args<'_>) -> Result<Val> {
    let batch = Batch::square(args)?;
    Ok([batch.source.clone(), batch.integers(&[])].into())
}

/// A matrix that is not positive definite gives NaN.
fn cholesky(args: &Args<'_>) -> Result<Kernel> {
    let is_upper = args.flag("upper")?;
    let checks = args.flag("check_errors")?;
    let count = args.shape("self")?.iter().rev().take(2).product();
    each_matrix(move |matrix, _, results| {
        let oriented = |matrix: Matrix| if is_upper { matrix.transposed() } else { matrix };
        let factor = oriented(matrix).cholesky().map(oriented);
        let info = factor.as_ref().err().copied().unwrap_or(0);
        results.put(0, factor.map_or_else(|_| vec![f64::NAN; count], |factor| factor.to_vec()));
        results.put_info(1, info);
        if checks { check_info("linalg.cholesky", info as i64) } else { Ok(()) }
    })
}

fn qr_shape(args: &Args<'_>) -> Result<Val> {
    let batch = Batch::of(args)?;
    let mode = args.string("mode").unwrap_or_default();
    ensure!(["reduced", "complete", "r"].contains(&mode), "there is no mode `{mode}`");
    let inner = if mode == "complete" { batch.rows.clone() } else { batch.least_side() };
    let q = if mode == "r" { batch.nothing() } else { batch.floats(&[batch.rows, &inner]) };
    Ok([q, batch.floats(&[&inner, batch.columns])].into())
}

fn qr(args: &Args<'_>) -> Result<Kernel> {
    let has_q = args.string("mode") != Some("r");
    each_matrix(move |matrix, _, results| {
        let shape_of_r = results.outputs[1].shape;
        let inner = shape_of_r[shape_of_r.len() - 2];
        let [q, r] = matrix.qr(if has_q { inner } else { 0 }, inner);
        results.put(0, q.to_vec());
        results.put(1, r.to_vec());
        Ok(())
    })
}

fn eigh_shape(args: &Args<'_>) -> Result<Val> {
    let batch = Batch::square(args)?;
    let vectors = if args.flag("compute_v")? { batch.source.clone() } else { batch.nothing() };
    Ok([batch.floats(&[batch.rows]), vectors].into())
}

fn eigh(args: &Args<'_>) -> Result<Kernel> {
    let is_upper = args.string("UPLO").is_some_and(|triangle| triangle.eq_ignore_ascii_case("U"));
    let has_vectors = args.flag("compute_v")?;
    each_matrix(move |matrix, _, results| {
        let eigen = if is_upper { matrix.transposed() } else { matrix }.symmetric_eigen();
        let (values, vectors) = eigen.ok_or_else(|| no_convergence("linalg.eigh"))?;
        results.put(0, values);
        results.put(1, if has_vectors { vectors.to_vec() } else { Vec::new() });
        Ok(())
    })
}

fn no_convergence(api: &str) -> crate::Error {
    invalid!("{api}: the algorithm failed to converge; the input may hold values that are not finite")
}

fn svd_shape(args: &Args<'_>) -> Result<Val> {
    let batch = Batch::of(args)?;
    let least = batch.least_side();
    let values = batch.floats(&[&least]);
    if !args.flag("compute_uv")? {
        return Ok([batch.nothing(), values, batch.nothing()].into());
    }
    let [left, right] = if args.flag("full_matrices")? { [batch.rows, batch.columns] } else { [&least; 2] };
    Ok([batch.floats(&[batch.rows, left]), values, batch.floats(&[right, batch.columns])].into())
}

fn svd(args: &Args<'_>) -> Result<Kernel> {
    let has_vectors = args.flag("compute_uv")?;
    let is_full = args.flag("full_matrices")?;
    each_matrix(move |matrix, _, results| {
        let Svd { values, vectors } = matrix.svd(has_vectors, is_full).ok_or_else(|| no_convergence("linalg.svd"))?;
        results.put(1, values);
        if let Some([u, vh]) = vectors {
            results.put(0, u.to_vec());
            results.put(2, vh.to_vec());
        }
        Ok(())
    })
}

fn exponential(_: &Args<'_>) -> Result<Kernel> {
    each_matrix(|matrix, _, results| {
        results.put(0, matrix.exp().to_vec());
        Ok(())
    })
}

/// `A X = B`, for batches of one shape.
fn solve_shape(args: &Args<'_>) -> Result<Val> {
    let batch = Batch::square(args)?;
    let right = args.tensor("B")?;
    let rank = batch.source.rank();
    let fits = right.rank() == rank && shapes_may_equal(&right.shape[..rank - 1], &batch.source.shape[..rank - 1]);
    ensure!(fits && right.dtype == batch.source.dtype, "{} and {right} are no linear system", batch.source);
    Ok(right.clone().into())
}

fn solve(args: &Args<'_>) -> Result<Kernel> {
    let is_upper = args.flag("upper")?;
    let has_unit_diagonal = args.flag("unitriangular")?;
    each_matrix(move |matrix, inputs, results| {
        let right = matrix_of(inputs[1], results.position);
        results.put(0, matrix.solve_triangular(right, is_upper, has_unit_diagonal).to_vec());
        Ok(())
    })
}

/// The row of the original that each row of an LU factorization came from.
fn order_shape(args: &Args<'_>) -> Result<Val> {
    let pivots = args.tensor("pivots")?;
    let (_, leading) = pivots.shape.split_last().ok_or_else(|| invalid!("{pivots} are no pivots"))?;
    Ok(TensorType::new(DType::I64, leading.iter().chain([&args.size("rows")?])).into())
}

fn pivot_order(args: &Args<'_>) -> Result<Kernel> {
    let rows = args.int("rows")? as usize;
    let count = args.shape("pivots")?.pop().unwrap_or(0);
    ensure!(count <= rows, "there are more pivots than rows");
    kernel(move |inputs, outputs| {
        for (matrix, order) in outputs[0].as_mut_slice::<i64>().chunks_exact_mut(rows).enumerate() {
            order.iter_mut().zip(0..).for_each(|(row, number)| *row = number);
            for place in 0..count {
                let pivot = inputs[0].get::<i64>(matrix * count + place);
                ensure!((1..=rows as i64).contains(&pivot), "a pivot must lie between 1 and {rows}, not {pivot}");
                order.swap(place, pivot as usize - 1);
            }
        }
        Ok(())
    })
}
