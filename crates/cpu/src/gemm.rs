//! The GEMM: decode a chunk of tokens, then share out its tiles.

use std::sync::Arc;

use tilehone_core::{
    Args, Dtype, Error, GemmInput, GemmProblem, GemmSpec, Place, Plan, QuantScheme, Result, Stream, Variant, WHOLE_ROW,
    reference,
};

use crate::config::Config;
use crate::convert;
use crate::engine::{Engine, Tile};
use crate::pool::{ELEMENT_WORK, Pool, rows_per_job};
use crate::weights::Weights;
use crate::workspace::{self, even_part};

/// Decoded tokens that are held at once.
const CHUNK_BYTES: usize = 32 << 20;

pub struct GemmPlan {
    spec: GemmSpec,
    config: Config,
    engine: &'static dyn Engine,
    pool: Arc<Pool>,
    /// The format of the weights.
    scheme: QuantScheme,
    /// Words in the operand row of one matrix's part of a token.
    row_words: usize,
    chunk_tokens: usize,
}

impl GemmPlan {
    pub fn new(spec: &GemmSpec, config: Config, pool: Arc<Pool>) -> Result<Self> {
        let GemmProblem { m, k, batch, weights, .. } = spec.problem;
        let dtype = if let GemmInput::Values(dtype) = spec.input { dtype } else { Dtype::Bf16 };
        let variant = Variant::for_tokens(weights, dtype);
        let engine = config.unit.for_operands(variant.half == Dtype::Bf16).engine()?;
        let row_words = spec.problem.k_blocks() * engine.block_words();
        let most = CHUNK_BYTES / (batch * row_words * 4);
        if most == 0 {
            return Err(Error::Unsupported(format!(
                "a token has {} values, too many for the CPU's workspace",
                batch * k
            )));
        }
        let whole_tiles = if most > config.block_m { most - most % config.block_m } else { most };
        let scheme = weights.scheme_of(variant);
        Ok(Self { spec: *spec, config, engine, pool, scheme, row_words, chunk_tokens: whole_tiles.min(m) })
    }

    fn workspace_words(&self) -> [usize; 1] {
        [self.chunk_tokens * self.spec.problem.batch * self.row_words]
    }

    /// Fills `rows`, `[token][batch]`, with the operand rows of tokens from `first`.
    fn load(&self, x: &[u8], scales: &[[u8; 4]], first: usize, rows: &mut [f32]) {
        let (problem @ GemmProblem { k, batch, .. }, strides) = (self.spec.problem, self.spec.strides());
        let (per_job, scheme) = (rows_per_job(k), problem.token_scheme(self.spec.ue8m0));
        let (work, scales_per_row) = (rows.len() / self.row_words * k * ELEMENT_WORK, problem.token_scales() / batch);
        let jobs = (first * batch..).step_by(per_job).zip(rows.chunks_mut(per_job * self.row_words));
        self.pool.run(work, jobs, |(first, rows)| {
            let (mut values, mut codes) = (Vec::new(), Vec::new());
            for (index, row) in (first..).zip(rows.chunks_exact_mut(self.row_words)) {
                let (token, matrix) = (index / batch, index % batch);
                let start = token * strides[0] + matrix * strides[1];
                match self.spec.input {
                    GemmInput::Quantized { scale_strides: [down, along] } => {
                        let column = |block: usize| matrix * scales_per_row + block.min(scales_per_row - 1);
                        let scale = |block| f32::from_le_bytes(scales[token * down + column(block) * along]);
                        self.engine.load_codes(&x[start..][..k], &scale, row);
                    }
                    GemmInput::Values(dtype) => {
                        values.resize(self.spec.x_columns(), 0.0);
                        convert::widen(dtype, &x[start * dtype.bytes()..][..values.len() * dtype.bytes()], &mut values);
                        if self.spec.gated {
                            values = reference::gate(dtype, &values);
                        }
                        if let Some(scheme) = scheme.filter(|scheme| scheme.group.1 == WHOLE_ROW) {
                            let mut scale = [0; 4];
                            codes.resize(k, 0);
                            self.engine.quantize(scheme, &values, k, &mut codes, &mut scale);
                            self.engine.load_codes(&codes, &|_| f32::from_le_bytes(scale), row);
                        } else {
                            self.engine.load_values(&values, scheme, row);
                        }
                    }
                }
            }
        });
    }

    fn multiply(&self, matrices: &[Weights<'_>], bias: &[f32], rows: &[f32], out: &mut [u8]) {
        let (GemmProblem { n, k, batch, .. }, dtype) = (self.spec.problem, self.spec.out);
        let of_matrix = |matrix| Vec::from_iter(rows.chunks_exact(self.row_words).skip(matrix).step_by(batch));
        let tokens: Vec<_> = (0..batch).map(of_matrix).collect();
        let (count, row_bytes) = (tokens[0].len(), n * dtype.bytes());
        let (block_m, block_n) = (even_part(count, self.config.block_m), self.config.block_n);
        let bands = (0..).step_by(block_m).zip(out.chunks_mut(block_m * batch * row_bytes)).flat_map(|(top, out)| {
            let parts = workspace::columns(out.chunks_exact_mut(batch * row_bytes), batch * row_bytes, row_bytes);
            parts.enumerate().map(move |(matrix, out)| (matrix, top..top + out.len(), out))
        });
        let tiles = bands.flat_map(|(matrix, band, out)| {
            let columns = (0..n).step_by(block_n).zip(workspace::columns(out, row_bytes, block_n * dtype.bytes()));
            columns.map(move |(left, out)| (matrix, band.clone(), left..n.min(left + block_n), out))
        });
        self.pool.run(count * batch * n * k, tiles, |(matrix, band, rows, mut out)| {
            let (bias, tokens) = (bias.get(matrix * n + rows.start..).unwrap_or_default(), &tokens[matrix][band]);
            let stream = self.config.streams(tokens.len());
            let tile = Tile { matrices: &matrices[matrix..=matrix], rows, tokens, stream };
            tile.run(self.engine, &mut |token, sums| {
                sums.iter_mut().zip(bias).for_each(|(sum, bias)| *sum += bias);
                convert::narrow(dtype, &sums[..tile.rows.len()], out[token]);
            });
        });
    }
}

impl Plan for GemmPlan {
    fn workspace_bytes(&self) -> usize {
        workspace::bytes_for(self.workspace_words())
    }

    fn run(&self, _stream: Stream, args: Args<'_>) -> Result<()> {
        let Args::Gemm(args) = args else { return Err(args.mismatch()) };
        self.spec.check(&args, Place::Host, self.workspace_bytes())?;
        let problem @ GemmProblem { m, n, batch, layout, .. } = self.spec.problem;
        if m == 0 {
            return Ok(());
        }
        let x = args.x.host::<u8>("x")?;
        let x_scale = args.x_scale.map_or(Ok(&[][..]), |scales| scales.host::<u8>("x_scale"))?.as_chunks().0;
        let stacks = [args.w.host::<u8>("w")?, args.w_scale.host("w_scale")?];
        let matrix = |index| {
            let parts = stacks.map(|stack| &stack[stack.len() / batch * index..][..stack.len() / batch]);
            Weights::new(self.scheme, layout, parts, [n, problem.padded_k()])
        };
        let matrices: Vec<_> = (0..batch).map(matrix).collect();
        let mut bias = Vec::new();
        if let (Some(dtype), Some(bytes)) = (self.spec.bias, args.bias) {
            bias.resize(batch * n, 0.0);
            convert::widen(dtype, bytes.host("bias")?, &mut bias);
        }
        let [rows] = workspace::carve(args.workspace.host("workspace")?, self.workspace_words());
        let token_bytes = batch * n * self.spec.out.bytes();
        for (chunk, out) in args.out.host::<u8>("out")?.chunks_mut(self.chunk_tokens * token_bytes).enumerate() {
            let rows = &mut rows[..out.len() / token_bytes * batch * self.row_words];
            self.load(x, x_scale, chunk * self.chunk_tokens, rows);
            self.multiply(&matrices, &bias, rows, out);
        }
        Ok(())
    }
}

/// Copies rows of `from_len` bytes to the starts of longer ones, and fills the rest with copies of `padding`.
pub fn pad_rows(from: &[u8], from_len: usize, to: &mut [u8], to_len: usize, padding: &[u8]) {
    for (from, to) in from.chunks_exact(from_len).zip(to.chunks_exact_mut(to_len)) {
        to[..from_len].copy_from_slice(from);
        to[from_len..].iter_mut().zip(padding.iter().cycle()).for_each(|(byte, padding)| *byte = *padding);
    }
}
