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
    /// What sets the case apart, where its spec does not say.
    pub note: &'static str,
}

impl Gemm {
    /// A case with these codes, scales and bias, whose tokens hold NaN.
    pub fn on(spec: GemmSpec, w: Guarded, w_scale: Guarded, bias: Option<Guarded>) -> Self {
        let len = spec.x_len();
        let (x, x_scale) = match spec.input {
            GemmInput::Values(dtype) => (Guarded::new(len * dtype.bytes()), None),
            GemmInput::Quantized { .. } => (Guarded::new(len), Some(Guarded::new(spec.x_scale_bytes()))),
        };
        Self { spec, x, x_scale, w, w_scale, bias, exact: false, answer: None, note: "" }
    }

    /// Signed data, drawn on the device, with results near unit size.
    pub fn random(spec: GemmSpec) -> Self {
        let (GemmProblem { n, k, batch, .. }, scheme) = (spec.problem, weight_scheme(&spec));
        let [codes, scales] = Random::quantized(scheme, CODE_DEVIATION, 1.0 / (k as f32).sqrt());
        let w = pack(&spec.problem, Guarded::random(batch * n * scheme.row_bytes(k), codes, 1));
        let w_scale = Guarded::random(batch * scheme.scale_bytes(n, k), scales, 2);
        let bias = spec.bias.map(|dtype| Guarded::random(batch * n * dtype.bytes(), Random::Normal(dtype, 1.0), 3));
        let mut case = Self::on(spec, w, w_scale, bias);
        case.redraw(0);
        case
    }

    /// Small integers and scales that are powers of two, so that any order of summation gives the same bits.
    pub fn exact(spec: GemmSpec) -> Self {
        let (GemmProblem { m, n, k, batch, .. }, scheme) = (spec.problem, weight_scheme(&spec));
        let mut rng = Rng((m * 31 + n * 7 + k) as u64);
        let values = rng.exact_tokens(m * batch, k, BLOCK, 0.875);
        let codes = rng.picks(&EXACT_WEIGHTS.map(|weight| scheme.element.encode(weight)), batch * n * k);
        let codes = codes.iter().flat_map(|code| code.to_le_bytes().into_iter().take(scheme.row_bytes(1)));
        let w = pack(&spec.problem, Guarded::of(&Vec::from_iter(codes)));
        let w_scale = Guarded::of(&rng.picks(&[0.25f32, 0.5, 1.0, 2.0], batch * scheme.scale_bytes(n, k) / 4));
        let biases = rng.picks(&[-9.5, -0.25, 0.0, 3.0, 40.0], batch * n);
        let mut case = Self::on(spec, w, w_scale, spec.bias.map(|dtype| Guarded::of(&dtype.encode(&biases))));
        case.set_tokens(&values);
        Self { exact: true, ..case }
    }

    pub fn noted(self, note: &'static str) -> Self {
        Self { note, ..self }
    }

    /// Gives the tokens these values, `[m][batch][k]`. The gaps that strides leave between rows or scales hold NaN.
    pub fn set_tokens(&mut self, values: &[f32]) {
        let (problem @ GemmProblem { m, k, .. }, mut x) = (self.spec.problem, vec![POISON; self.x.mem().len()]);
        let tokens = Vec::from_iter(0..m);
        let (stored, bytes) = match self.spec.input {
            GemmInput::Values(dtype) => (dtype.encode(values), dtype.bytes()),
            GemmInput::Quantized { scale_strides } => {
                let quantized = reference::quantize(problem.token_scheme(false).unwrap(), values, k);
                let mut scales = vec![f32::NAN; self.spec.x_scale_bytes() / 4];
                let places = places(&tokens, problem.token_scales(), scale_strides);
                places.zip(Dtype::F32.decode(&quantized.scales)).for_each(|(place, scale)| scales[place] = scale);
                self.x_scale.as_mut().unwrap().write(0, &scales);
                (quantized.codes, 1)
            }
        };
        for (start, row) in places(&tokens, problem.batch, self.spec.strides()).zip(stored.chunks(k * bytes)) {
            x[start * bytes..][..row.len()].copy_from_slice(row);
        }
        self.x.write(0, &x);
    }

    pub fn args<'a>(&'a self, out: MemMut<'a>, workspace: MemMut<'a>) -> GemmArgs<'a> {
        let (x_scale, bias) = (self.x_scale.as_ref().map(Guarded::mem), self.bias.as_ref().map(Guarded::mem));
        GemmArgs { x: self.x.mem(), x_scale, w: self.w.mem(), w_scale: self.w_scale.mem(), bias, out, workspace }
    }

    /// `[row][batch][k]`.
    fn dequantized_tokens(&self, rows: &[usize]) -> Vec<f32> {
        let problem @ GemmProblem { k, batch, .. } = self.spec.problem;
        let scheme = problem.token_scheme(self.spec.ue8m0);
        match self.spec.input {
            GemmInput::Values(dtype) if self.spec.x_strides.is_some() => {
                let all = self.x.values(dtype);
                places(rows, batch, self.spec.strides()).flat_map(|start| &all[start..][..k]).copied().collect()
            }
            GemmInput::Values(dtype) => {
                let mut values = dtype.decode(&self.x.rows(rows, batch * self.spec.x_columns() * dtype.bytes()));
                if self.spec.gated {
                    values = values.chunks(2 * k).flat_map(|token| reference::gate(dtype, token)).collect();
                }
                scheme.map(|scheme| reference::round_trip(scheme, &values, k)).unwrap_or(values)
            }
            GemmInput::Quantized { scale_strides } => {
                let (all, codes) = (self.x_scale.as_ref().unwrap().bytes(), self.x.rows(rows, batch * k));
                let places = places(rows, problem.token_scales(), scale_strides);
                let scales = places.flat_map(|place| &all[4 * place..][..4]).copied().collect();
                Quantized { scheme: scheme.unwrap(), rows: rows.len() * batch, columns: k, codes, scales }.dequantize()
            }
        }
    }
}

/// The offsets of the `count` items of each of these rows.
fn places(rows: &[usize], count: usize, [down, along]: [usize; 2]) -> impl Iterator<Item = usize> {
    rows.iter().flat_map(move |row| (0..count).map(move |index| row * down + index * along))
}

fn weight_scheme(spec: &GemmSpec) -> QuantScheme {
    let dtype = if let GemmInput::Values(dtype) = spec.input { dtype } else { Dtype::Bf16 };
    spec.problem.weights.scheme_of(Variant::for_tokens(spec.problem.weights, dtype))
}

fn pack(problem: &GemmProblem, w: Guarded) -> Guarded {
    if problem.layout == WeightLayout::Preshuffled || problem.weights == WeightFormat::Unquantized {
        return w;
    }
    let rows = problem.batch * problem.n;
    let mut packed = Guarded::new(rows * problem.padded_k());
    device().pack_linear(Stream::DEFAULT, rows, problem.k, w.mem(), packed.mem_mut()).unwrap();
    packed
}

impl fmt::Display for Gemm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let GemmSpec { problem, input, out, bias, constant_weights, ue8m0, x_strides, gated } = self.spec;
        write!(f, "{} ", Problem::Gemm(problem))?;
        match input {
            GemmInput::Values(dtype) => write!(f, "x={dtype:?} out={out:?}")?,
            GemmInput::Quantized { scale_strides } => write!(f, "strides={scale_strides:?} out={out:?}")?,
        }
        bias.map_or(Ok(()), |bias| write!(f, " bias={bias:?}"))?;
        x_strides.map_or(Ok(()), |strides| write!(f, " x_strides={strides:?}"))?;
        let flags = [
            (!constant_weights, "unpacked"),
            (ue8m0, "ue8m0"),
            (gated, "gated"),
            (self.exact, "exact"),
            (!self.note.is_empty(), self.note),
        ];
        flags.into_iter().filter(|flag| flag.0).try_for_each(|(_, flag)| write!(f, " {flag}"))
    }
}

impl Case for Gemm {
    fn spec(&self) -> Spec {
        Spec::Gemm(self.spec)
    }

    fn output(&self) -> (Dtype, usize) {
        (self.spec.out, self.spec.problem.batch * self.spec.problem.n)
    }

    fn is_optional_for(&self, libtype: Libtype) -> bool {
        // TMA reads only rows that start on 16 bytes, and 16-bit operands are read where they lie.
        let (problem, [down, along]) = (self.spec.problem, self.spec.strides());
        let is_unaligned = problem.weights == WeightFormat::Unquantized
            && [problem.k, down, along].iter().any(|elements| !elements.is_multiple_of(8));
        libtype == Libtype::Cublaslt || libtype == Libtype::Wgmma && is_unaligned
    }

    fn limit(&self) -> Limit {
        match self.spec.out {
            dtype if self.exact => Limit::Exact(dtype),
            // The usual limit would let a rounding to 16 bits pass.
            Dtype::F32 => Limit::Within(Tolerance { row: 1e-4, cosine: None }),
            _ => Limit::Within(Tolerance::GEMM),
        }
    }

    fn enqueue(&self, plan: &dyn Plan, stream: Stream, out: MemMut<'_>, workspace: MemMut<'_>) -> Result<()> {
        plan.run(stream, Args::Gemm(self.args(out, workspace)))
    }

    fn reference(&self, rows: &[usize]) -> Vec<f32> {
        let problem @ GemmProblem { n, k, layout, batch, .. } = self.spec.problem;
        if let Some(answer) = &self.answer {
            return rows.iter().flat_map(|row| &answer[row * n..][..n]).copied().collect();
        }
        if rows.is_empty() {
            return Vec::new();
        }
        let (x, (code_bytes, scale_bytes)) = (self.dequantized_tokens(rows), problem.matrix_bytes());
        let bias = self.bias.as_ref().zip(self.spec.bias).map(|(bias, dtype)| bias.values(dtype));
        let mut out = vec![0.0; rows.len() * batch * n];
        for index in 0..batch {
            let [codes, scales] = [(&self.w, code_bytes), (&self.w_scale, scale_bytes)]
                .map(|(all, bytes)| all.mem().slice(index * bytes..(index + 1) * bytes));
            let w = Matrix { layout, ..Matrix::plain(weight_scheme(&self.spec), codes, scales, n, problem.padded_k()) };
            let x = Vec::from_iter(x.chunks(k).skip(index).step_by(batch)).concat();
            let part = reference::gemm(&product, &w, &x, k, bias.as_ref().map(|bias| &bias[index * n..][..n])).unwrap();
            out.chunks_mut(n)
                .skip(index)
                .step_by(batch)
                .zip(part.chunks(n))
                .for_each(|(to, from)| to.copy_from_slice(from));
        }
        out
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
