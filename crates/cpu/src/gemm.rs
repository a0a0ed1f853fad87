//! The block-scale GEMM: decode a chunk of tokens, then share out its tiles.

use std::sync::Arc;

use tilehone_core::{Args, Error, GemmInput, GemmProblem, GemmSpec, Place, Plan, QuantScheme, Result, Stream};

use crate::config::Config;
use crate::convert;
use crate::engine::{Engine, Tile};
use crate::formats::Kind;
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
    /// Words in a token's operand row.
    row_words: usize,
    chunk_tokens: usize,
}

impl GemmPlan {
    pub fn new(spec: &GemmSpec, config: Config, pool: Arc<Pool>) -> Result<Self> {
        let engine = config.unit.engine()?;
        let row_words = spec.problem.k_blocks() * engine.block_words();
        let most = CHUNK_BYTES / (row_words * 4);
        if most == 0 {
            return Err(Error::Unsupported(format!("K is {}, too long for the CPU's workspace", spec.problem.k)));
        }
        let whole_tiles = if most > config.block_m { most - most % config.block_m } else { most };
        Ok(Self { spec: *spec, config, engine, pool, row_words, chunk_tokens: whole_tiles.min(spec.problem.m) })
    }

    /// Fills `rows` with the operand rows of tokens from `first`.
    fn load(&self, x: &[u8], scales: &[[u8; 4]], first: usize, rows: &mut [f32]) {
        let (k, batch) = (self.spec.problem.k, rows_per_job(self.spec.problem.k));
        let work = rows.len() / self.row_words * k * ELEMENT_WORK;
        self.pool.run(work, (first..).step_by(batch).zip(rows.chunks_mut(batch * self.row_words)), |(first, rows)| {
            let mut values = Vec::new();
            for (token, row) in (first..).zip(rows.chunks_exact_mut(self.row_words)) {
                match self.spec.input {
                    GemmInput::Quantized { scale_strides: [down, along] } => {
                        let scale = |block| f32::from_le_bytes(scales[token * down + block * along]);
                        self.engine.load_codes(&x[token * k..][..k], &scale, row);
                    }
                    GemmInput::Values(dtype) => {
                        values.resize(k, 0.0);
                        convert::widen(dtype, &x[token * k * dtype.bytes()..][..k * dtype.bytes()], &mut values);
                        self.engine.load_values(&values, Some(QuantScheme::fp8_rows(self.spec.ue8m0)), row);
                    }
                }
            }
        });
    }

    fn multiply(&self, weights: Weights<'_>, bias: &[f32], rows: &[f32], out: &mut [u8]) {
        let (GemmProblem { n, k, .. }, dtype) = (self.spec.problem, self.spec.out);
        let tokens: Vec<&[f32]> = rows.chunks_exact(self.row_words).collect();
        let (block_m, block_n) = (even_part(tokens.len(), self.config.block_m), self.config.block_n);
        let tiles =
            tokens.chunks(block_m).zip(out.chunks_mut(block_m * n * dtype.bytes())).flat_map(|(tokens, out)| {
                let columns = workspace::columns(out, n * dtype.bytes(), block_n * dtype.bytes());
                (0..n).step_by(block_n).zip(columns).map(move |(left, out)| (tokens, left..n.min(left + block_n), out))
            });
        self.pool.run(tokens.len() * n * k, tiles, |(tokens, rows, mut out)| {
            let bias = bias.get(rows.clone()).unwrap_or_default();
            let tile = Tile { matrices: &[weights], rows, tokens, stream: self.config.streams(tokens.len()) };
            self.engine.multiply(&tile, &mut |token, sums| {
                sums.iter_mut().zip(bias).for_each(|(sum, bias)| *sum += bias);
                convert::narrow(dtype, &sums[..tile.rows.len()], out[token]);
            });
        });
    }
}

impl Plan for GemmPlan {
    fn workspace_bytes(&self) -> usize {
        workspace::bytes_for([self.chunk_tokens * self.row_words])
    }

    fn run(&self, _stream: Stream, args: Args<'_>) -> Result<()> {
        let Args::Gemm(args) = args else { return Err(args.mismatch()) };
        self.spec.check(&args, Place::Host, self.workspace_bytes())?;
        let problem = self.spec.problem;
        if problem.m == 0 {
            return Ok(());
        }
        let x = args.x.host::<u8>("x")?;
        let x_scale = args.x_scale.map_or(Ok(&[][..]), |scales| scales.host::<u8>("x_scale"))?.as_chunks().0;
        let weights = Weights {
            kind: Kind::new(problem.weights, problem.layout),
            codes: args.w.host("w")?,
            scales: args.w_scale.host("w_scale")?,
            rows: problem.n,
            blocks: problem.k_blocks(),
        };
        let mut bias = Vec::new();
        if let (Some(dtype), Some(bytes)) = (self.spec.bias, args.bias) {
            bias.resize(problem.n, 0.0);
            convert::widen(dtype, bytes.host("bias")?, &mut bias);
        }
        let [rows] = workspace::carve(args.workspace.host("workspace")?, [self.chunk_tokens * self.row_words]);
        let row_bytes = problem.n * self.spec.out.bytes();
        for (chunk, out) in args.out.host::<u8>("out")?.chunks_mut(self.chunk_tokens * row_bytes).enumerate() {
            let rows = &mut rows[..out.len() / row_bytes * self.row_words];
            self.load(x, x_scale, chunk * self.chunk_tokens, rows);
            self.multiply(weights, &bias, rows, out);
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
