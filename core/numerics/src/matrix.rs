//! Factorizations in f64, with LAPACK's conventions wherever those make a result unique.

use nalgebra::{DMatrix, DVector};

/// Iterative methods give up after this many steps for each row.
const STEPS_PER_ROW: usize = 300;

/// A dense matrix.
#[derive(Clone, Debug)]
pub struct Matrix(DMatrix<f64>);

/// `P A = L U`.
pub struct Lu {
    /// `U`, with `L` below its diagonal.
    pub factors: Matrix,
    /// The row, from zero, that each row in turn was swapped with.
    pub swaps: Vec<usize>,
}

/// `A = U diag(S) Vh`, with the greatest singular value first.
pub struct Svd {
    /// `S`.
    pub values: Vec<f64>,
    /// `U` and `Vh`, if they were asked for.
    pub vectors: Option<[Matrix; 2]>,
}

impl Matrix {
    /// The matrix whose elements, in row-major order, are `element` of their position.
    pub fn from_fn(rows: usize, columns: usize, element: &dyn Fn(usize) -> f64) -> Matrix {
        Matrix(DMatrix::from_fn(rows, columns, |row, column| element(row * columns + column)))
    }

    /// Its elements in row-major order.
    pub fn to_vec(&self) -> Vec<f64> {
        self.0.transpose().data.into()
    }

    /// Its transpose.
    pub fn transposed(&self) -> Matrix {
        Matrix(self.0.transpose())
    }

    /// The position of the first zero on its diagonal.
    pub fn first_zero_pivot(&self) -> Option<usize> {
        (0..self.least_side()).find(|at| self.0[(*at, *at)] == 0.0)
    }

    fn least_side(&self) -> usize {
        self.0.nrows().min(self.0.ncols())
    }

    fn is_finite(&self) -> bool {
        self.0.iter().all(|element| element.is_finite())
    }

    /// With partial pivoting. A singular matrix leaves a zero on the diagonal.
    pub fn lu(self) -> Lu {
        let rows = self.0.nrows();
        let count = self.least_side();
        let lu = self.0.lu();
        let mut order = DVector::from_iterator(rows, 0..rows);
        lu.p().permute_rows(&mut order);
        // Each swap brings the row that ends in a place from wherever the earlier ones have left it.
        let mut current: Vec<usize> = (0..rows).collect();
        let mut swaps = Vec::new();
        for place in 0..count {
            let found = (place..rows).find(|at| current[*at] == order[place]).unwrap_or(place);
            current.swap(place, found);
            swaps.push(found);
        }
        let lower = lu.l();
        let upper = lu.u();
        let factor = |row, column| if row > column { lower[(row, column)] } else { upper[(row, column)] };
        Lu { factors: Matrix(DMatrix::from_fn(rows, upper.ncols(), factor)), swaps }
    }

    /// `X` such that its triangle times `X` is `right`. A zero on the diagonal gives infinities, as in BLAS.
    pub fn solve_triangular(mut self, mut right: Matrix, is_upper: bool, has_unit_diagonal: bool) -> Matrix {
        if has_unit_diagonal {
            self.0.fill_diagonal(1.0);
        }
        match is_upper {
            true => self.0.solve_upper_triangular_unchecked_mut(&mut right.0),
            false => self.0.solve_lower_triangular_unchecked_mut(&mut right.0),
        }
        right
    }

    /// `L` from its lower triangle, or else the order of the first leading minor that is not positive definite.
    pub fn cholesky(self) -> Result<Matrix, usize> {
        let leading = |order: usize| self.0.view((0, 0), (order, order)).into_owned().cholesky();
        match leading(self.0.nrows()) {
            Some(factor) => Ok(Matrix(factor.unpack())),
            None => {
                Err((1..=self.0.nrows()).collect::<Vec<_>>().partition_point(|order| leading(*order).is_some()) + 1)
            }
        }
    }

    /// So many columns of `Q`, and so many rows of `R`.
    ///
    /// The library makes the diagonal of `R` positive. LAPACK keeps what each reflection gives, so it is done here.
    pub fn qr(self, columns_of_q: usize, rows_of_r: usize) -> [Matrix; 2] {
        let count = self.least_side();
        let mut r = self.0;
        let rows = r.nrows();
        let mut axes = Vec::new();
        for at in 0..count {
            let mut axis: DVector<f64> = r.column(at).rows_range(at..).into_owned();
            if axis.iter().skip(1).any(|element| *element != 0.0) {
                axis /= axis.amax();
                axis[0] += axis.norm().copysign(axis[0]);
                axis.normalize_mut();
                reflect(&mut r, at, &axis);
                axes.push((at, axis));
            }
        }
        let mut q = DMatrix::identity(rows, columns_of_q);
        axes.iter().rev().filter(|(at, _)| *at < columns_of_q).for_each(|(at, axis)| reflect(&mut q, *at, axis));
        r.fill_lower_triangle(0.0, 1);
        [Matrix(q), Matrix(r.rows(0, rows_of_r).into_owned())]
    }

    /// The eigenvalues of its lower triangle in rising order, and their vectors as columns. `None` if they do not
    /// converge.
    pub fn symmetric_eigen(mut self) -> Option<(Vec<f64>, Matrix)> {
        self.0.fill_upper_triangle_with_lower_triangle();
        let most_steps = STEPS_PER_ROW * self.0.nrows();
        let eigen = self.is_finite().then(|| self.0.try_symmetric_eigen(f64::EPSILON, most_steps))??;
        let mut order: Vec<usize> = (0..eigen.eigenvalues.len()).collect();
        order.sort_by(|a, b| eigen.eigenvalues[*a].total_cmp(&eigen.eigenvalues[*b]));
        let values = order.iter().map(|at| eigen.eigenvalues[*at]).collect();
        Some((values, Matrix(eigen.eigenvectors.select_columns(&order))))
    }

    /// With `is_full`, both matrices of vectors are square. `None` if it does not converge.
    pub fn svd(self, has_vectors: bool, is_full: bool) -> Option<Svd> {
        let count = self.least_side();
        let (rows, columns) = self.0.shape();
        if count == 0 {
            let side = |size: usize| if is_full { size } else { 0 };
            let vectors = [DMatrix::identity(rows, side(rows)), DMatrix::identity(side(columns), columns)].map(Matrix);
            return Some(Svd { values: Vec::new(), vectors: has_vectors.then_some(vectors) });
        }
        let is_finite = self.is_finite();
        let svd = is_finite
            .then(|| self.0.try_svd(has_vectors, has_vectors, 5.0 * f64::EPSILON, STEPS_PER_ROW * count))??;
        let vectors = svd.u.zip(svd.v_t).map(|(u, vh)| match is_full {
            true => [Matrix(u).completed(), Matrix(vh.transpose()).completed().transposed()],
            false => [Matrix(u), Matrix(vh)],
        });
        Some(Svd { values: svd.singular_values.data.into(), vectors })
    }

    /// Its orthonormal columns, and then as many more as make a basis.
    fn completed(self) -> Matrix {
        let (rows, columns) = self.0.shape();
        if rows == columns {
            return self;
        }
        let [mut basis, _] = self.clone().qr(rows, 0);
        basis.0.columns_mut(0, columns).copy_from(&self.0);
        basis
    }

    /// Its exponential. One that is not finite gives NaN.
    pub fn exp(mut self) -> Matrix {
        if !self.is_finite() {
            self.0.fill(f64::NAN);
            return self;
        }
        // The library's own scaling overflows its powers for a large matrix.
        let halvings = (self.0.amax() * self.0.nrows() as f64).log2().ceil().clamp(0.0, 1100.0) as i32;
        let root = (self.0 * 0.5f64.powi(halvings)).exp();
        Matrix((0..halvings).fold(root, |power, _| &power * &power))
    }
}

/// Reflects the rows and columns from `at` on in the plane that is normal to a unit `axis`.
fn reflect(matrix: &mut DMatrix<f64>, at: usize, axis: &DVector<f64>) {
    for mut column in matrix.view_range_mut(at.., at..).column_iter_mut() {
        let along = axis.dot(&column);
        column.axpy(-2.0 * along, axis, 1.0);
    }
}
