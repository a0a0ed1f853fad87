//! How far a result may be from the reference, and the measures of that distance.

use std::fmt;

/// The largest errors that an operator may have against the reference's f32 result.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Tolerance {
    /// Relative L2 error, in every row.
    pub row: f64,
    /// Cosine error over the whole result, where there is a limit on it.
    pub cosine: Option<f64>,
}

impl Tolerance {
    /// A GEMM's.
    pub const GEMM: Self = Self { row: 0.003, cosine: None };

    /// Whether `errors` are within the limits.
    pub fn admits(&self, errors: &Errors) -> bool {
        errors.row <= self.row && self.cosine.is_none_or(|limit| errors.cosine <= limit)
    }
}

/// How a result differs from the reference. A NaN in either makes the error infinite.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Errors {
    /// The worst row's [`relative_l2`].
    pub row: f64,
    /// The index of that row.
    pub worst_row: usize,
    /// The [`cosine_error`] overall.
    pub cosine: f64,
}

impl Errors {
    /// Compares `got` with `want`, both in rows of `columns`. Panics if their sizes differ.
    pub fn measure(got: &[f32], want: &[f32], columns: usize) -> Self {
        let mut errors = Self { row: 0.0, worst_row: 0, cosine: cosine_error(got, want) };
        for (index, (got, want)) in got.chunks(columns.max(1)).zip(want.chunks(columns.max(1))).enumerate() {
            let error = relative_l2(got, want);
            if error > errors.row {
                (errors.row, errors.worst_row) = (error, index);
            }
        }
        errors
    }
}

impl fmt::Display for Errors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "relative L2 error {:.2e} in row {}, cosine error {:.2e}", self.row, self.worst_row, self.cosine)
    }
}

/// `|got - want| / |want|`. Where `want` is all zero, anything but zero is infinitely wrong.
pub fn relative_l2(got: &[f32], want: &[f32]) -> f64 {
    ratio(sum(got, want, |got, want| (got - want).powi(2)), sum(got, want, |_, want| want * want)).sqrt()
}

/// AITER's measure, `1 - 2 got.want / (|got|^2 + |want|^2)`, which unlike the plain cosine also sees a wrong scale.
pub fn cosine_error(got: &[f32], want: &[f32]) -> f64 {
    ratio(sum(got, want, |got, want| (got - want).powi(2)), sum(got, want, |got, want| got * got + want * want))
}

/// AITER's `errRatio`: the share of elements that differ by over `0.01 + 0.01 |got|`. It is 1 if a value is not
/// finite, or if one difference is over half of both 1 and the largest magnitude.
pub fn err_ratio(got: &[f32], want: &[f32]) -> f64 {
    let gross = 0.5 * f64::from(got.iter().fold(1.0f32, |largest, got| largest.max(got.abs())));
    let count = |limit: &dyn Fn(f64) -> f64| {
        sum(got, want, |got, want| if got.is_finite() && (got - want).abs() <= limit(got) { 0.0 } else { 1.0 })
    };
    if count(&|_| gross) > 0.0 { 1.0 } else { ratio(count(&|got| 0.01 + 0.01 * got.abs()), got.len() as f64) }
}

fn sum(got: &[f32], want: &[f32], term: impl Fn(f64, f64) -> f64) -> f64 {
    assert_eq!(got.len(), want.len(), "a result and its reference differ in size");
    got.iter().zip(want).map(|(&got, &want)| term(got.into(), want.into())).sum()
}

fn ratio(error: f64, size: f64) -> f64 {
    match error / size {
        _ if error == 0.0 => 0.0,
        ratio if ratio.is_nan() => f64::INFINITY,
        ratio => ratio,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_bad_row_among_many_is_found() {
        let want = vec![1.0; 4000];
        let mut got = want.clone();
        got[2001] = 1.5;
        let errors = Errors::measure(&got, &want, 4);
        assert_eq!((errors.row, errors.worst_row), (0.25, 500));
        assert!(errors.cosine < 0.001 && !crate::ActivationFormat::Fp8.describe().tolerance.admits(&errors));
        assert_eq!(err_ratio(&got, &want), 1.0 / 4000.0);
    }

    #[test]
    fn nan_is_never_admitted_and_zero_matches_only_zero() {
        assert!(!Tolerance::GEMM.admits(&Errors::measure(&[1.0, f32::NAN, 1.0], &[1.0; 3], 1)));
        assert!(!Tolerance::GEMM.admits(&Errors::measure(&[1e-30], &[0.0], 1)));
        assert!(Tolerance::GEMM.admits(&Errors::measure(&[-0.0], &[0.0], 1)));
        assert_eq!(err_ratio(&[f32::NAN, 1.0], &[1.0; 2]), 1.0);
    }

    #[test]
    fn cosine_error_sees_a_wrong_scale() {
        assert_eq!(cosine_error(&[2.0, 4.0], &[1.0, 2.0]), 0.2);
    }
}
