//! GEMM cases.

use std::fmt;

use tilehone_core::accuracy::Tolerance;
use tilehone_core::reference::{self, Quantized};
use tilehone_core::*;

use super::memory::{Guarded, POISON};
use super::report::Limit;
use super::run::Case;
use super::{EXACT_WEIGHTS, Rng, device, product};

/// The deviation of random e4m3 codes.
pub const CODE_DEVIATION: f32 = 64.0;

/// The call that the tuner times, on plain weights.
pub fn plain(m: usize, n: usize, k: usize) -> GemmSpec {
    GemmSpec::tuned(GemmProblem::fp8(m, n, k, WeightLayout::Plain))
}

/// AITER's pre-shuffled call.
pub fn preshuffled(m: usize, n: usize, k: usize) -> GemmSpec {
    let spec = GemmSpec::tuned(GemmProblem::fp8(m, n, k, WeightLayout::Preshuffled));
    GemmSpec { input: GemmInput::Quantized { scale_strides: [1, m] }, constant_weights: false, ..spec }
}

/// `linear` on 16-bit input.
pub fn linear(m: usize, n: usize, k: usize, dtype: Dtype) -> GemmSpec {
    GemmSpec { input: GemmInput::Values(dtype), out: dtype, ..plain(m, n, k) }
}

pub fn row_major(spec: GemmSpec) -> GemmSpec {
    GemmSpec { input: GemmInput::row_major(&spec.problem), ..spec }
}

pub struct Gemm {
    pub spec: GemmSpec,
    pub x: Guarded,
    pub x_scale: Option<Guarded>,
    pub w: Guarded,
    pub w_scale: Guarded,
    pub bias: Option<Guarded>,
    pub exact: bool,
    /// A stored answer, which takes the reference's place.
    pub answer: Option<Vec<f32>>,
}

impl Gemm {
    /// Signed data, drawn on the device, with results near unit size.
    pub fn random(spec: GemmSpec) -> Self {
        let GemmProblem { m, n, k, .. } = spec.problem;
        let (x_bytes, x_scale) = match spec.input {
            GemmInput::Values(dtype) => (m * k * dtype.bytes(), None),
            GemmInput::Quantized { .. } => (m * k, Some(Guarded::new(spec.x_scale_bytes()))),
        };
        let scale = 1.0 / (CODE_DEVIATION * (k as f32).sqrt());
        let w = pack(&spec.problem, Guarded::random(n * k, Random::E4m3(CODE_DEVIATION), 1));
        let w_scale =
            Guarded::random(WeightFormat::Fp8.scale_bytes(n, k), Random::Uniform(0.5 * scale, 1.5 * scale), 2);
        let bias = spec.bias.map(|dtype| Guarded::random(n * dtype.bytes(), Random::Normal(dtype, 1.0), 3));
        let mut case = Self { spec, x: Guarded::new(x_bytes), x_scale, w, w_scale, bias, exact: false, answer: None };
        case.redraw(0);
        case
    }

    /// Small integers and scales that are powers of two, so that any order of summation gives the same bits.
    /// The gaps that strides leave between scales hold NaN.
    pub fn exact(spec: GemmSpec) -> Self {
        let (GemmProblem { m, n, k, .. }, blocks) = (spec.problem, spec.problem.k_blocks());
        let mut rng = Rng((m * 31 + n * 7 + k) as u64);
        let values = rng.exact_tokens(m, k, BLOCK, 0.875);
        let (x, x_scale) = match spec.input {
            GemmInput::Values(dtype) => (dtype.encode(&values), None),
            GemmInput::Quantized { scale_strides: [token, block] } => {
                let x = reference::quantize(QuantScheme::FP8_ROWS, &values, k);
                let mut strided = vec![POISON; spec.x_scale_bytes()];
                for (index, scale) in x.scales.chunks(4).enumerate() {
                    strided[4 * (index / blocks * token + index % blocks * block)..][..4].copy_from_slice(scale);
                }
                (x.codes, Some(Guarded::of(&strided)))
            }
        };
        let codes = EXACT_WEIGHTS.map(|weight| E4m3::from_f32(weight).0);
        let w = pack(&spec.problem, Guarded::of(&rng.picks(&codes, n * k)));
        let w_scale = Guarded::of(&rng.picks(&[0.25f32, 0.5, 1.0, 2.0], n.div_ceil(BLOCK) * blocks));
        let bias = spec.bias.map(|dtype| Guarded::of(&dtype.encode(&rng.picks(&[-9.5, -0.25, 0.0, 3.0, 40.0], n))));
        Self { spec, x: Guarded::of(&x), x_scale, w, w_scale, bias, exact: true, answer: None }
    }

    pub fn args<'a>(&'a self, out: MemMut<'a>, workspace: MemMut<'a>) -> GemmArgs<'a> {
        let (x_scale, bias) = (self.x_scale.as_ref().map(Guarded::mem), self.bias.as_ref().map(Guarded::mem));
        GemmArgs { x: self.x.mem(), x_scale, w: self.w.mem(), w_scale: self.w_scale.mem(), bias, out, workspace }
    }

    fn dequantized_tokens(&self, rows: &[usize]) -> Vec<f32> {
        let (k, blocks, scheme) =
            (self.spec.problem.k, self.spec.problem.k_blocks(), QuantScheme::fp8_rows(self.spec.ue8m0));
        match self.spec.input {
            GemmInput::Values(dtype) => {
                reference::round_trip(scheme, &dtype.decode(&self.x.rows(rows, k * dtype.bytes())), k)
            }
            GemmInput::Quantized { scale_strides: [token, block] } => {
                let all = self.x_scale.as_ref().unwrap().bytes();
                let places = rows.iter().flat_map(|row| (0..blocks).map(move |index| row * token + index * block));
                let scales = places.flat_map(|place| &all[4 * place..][..4]).copied().collect();
                Quantized { scheme, rows: rows.len(), columns: k, codes: self.x.rows(rows, k), scales }.dequantize()
            }
        }
    }
}

fn pack(problem: &GemmProblem, w: Guarded) -> Guarded {
    if problem.layout == WeightLayout::Preshuffled {
        return w;
    }
    let mut packed = Guarded::new(problem.n * problem.padded_k());
    device().pack_linear(Stream::DEFAULT, problem.n, problem.k, w.mem(), packed.mem_mut()).unwrap();
    packed
}

impl fmt::Display for Gemm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let GemmSpec { problem, input, out, bias, constant_weights, .. } = self.spec;
        write!(f, "{} ", Problem::Gemm(problem))?;
        match input {
            GemmInput::Values(dtype) => write!(f, "x={dtype:?} out={out:?}")?,
            GemmInput::Quantized { scale_strides } => write!(f, "strides={scale_strides:?} out={out:?}")?,
        }
        bias.map_or(Ok(()), |bias| write!(f, " bias={bias:?}"))?;
        write!(f, "{}{}", if constant_weights { "" } else { " unpacked" }, if self.exact { " exact" } else { "" })
    }
}

impl Case for Gemm {
    fn spec(&self) -> Spec {
        Spec::Gemm(self.spec)
    }

    fn output(&self) -> (Dtype, usize) {
        (self.spec.out, self.spec.problem.n)
    }

    fn limit(&self) -> Limit {
        if self.exact { Limit::Exact(self.spec.out) } else { Limit::Within(Tolerance::GEMM) }
    }

    fn enqueue(&self, plan: &dyn Plan, stream: Stream, out: MemMut<'_>, workspace: MemMut<'_>) -> Result<()> {
        plan.run(stream, Args::Gemm(self.args(out, workspace)))
    }

    fn reference(&self, rows: &[usize]) -> Vec<f32> {
        let GemmProblem { n, k, layout, .. } = self.spec.problem;
        if let Some(answer) = &self.answer {
            return rows.iter().flat_map(|row| &answer[row * n..][..n]).copied().collect();
        }
        if rows.is_empty() {
            return Vec::new();
        }
        let (codes, scales, columns) = (self.w.mem(), self.w_scale.mem(), self.spec.problem.padded_k());
        let w = Matrix { codes, scales, format: WeightFormat::Fp8, layout, rows: n, columns };
        let bias = self.bias.as_ref().zip(self.spec.bias).map(|(bias, dtype)| bias.values(dtype));
        reference::gemm(&product, &w, &self.dequantized_tokens(rows), k, bias.as_deref()).unwrap()
    }

    fn redraw(&mut self, seed: u64) {
        match self.spec.input {
            GemmInput::Values(dtype) => self.x.draw(Random::Normal(dtype, 1.0), 10 + seed),
            GemmInput::Quantized { .. } => self.x.draw(Random::E4m3(CODE_DEVIATION), 10 + seed),
        }
        if let Some(scales) = &mut self.x_scale {
            scales.draw(Random::Uniform(0.5 / CODE_DEVIATION, 1.5 / CODE_DEVIATION), 1000 + seed);
        }
    }

    fn tokens(&mut self) -> &mut Guarded {
        &mut self.x
    }

    fn operands(&self) -> Vec<(&'static str, &Guarded)> {
        let optional = [("x_scale", &self.x_scale), ("bias", &self.bias)];
        let given = optional.into_iter().filter_map(|(name, operand)| Some((name, operand.as_ref()?)));
        given.chain([("x", &self.x), ("w", &self.w), ("w_scale", &self.w_scale)]).collect()
    }
}
