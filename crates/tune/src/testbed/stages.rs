//! AITER's `err1` and `err2`: each stage of a MoE against its own reference.
//!
//! The intermediate lies in a workspace, in an order of the back end's own. So the kernels run on one expert whose down
//! matrix only copies it to the result, and then on the same expert with its real down matrix.

use tilehone_core::accuracy::err_ratio;
use tilehone_core::{
    Args, Backend, ExpertShape, Kernel, MoeArgs, MoeProblem, Random, Result, Spec, Stages, Stream, reference,
};

use super::experts::{MoeWeights, Stack};
use super::operands::{download, random, upload};

const TOKENS: usize = 16;

/// For each stage, the share of its outputs that are beyond AITER's tolerance.
pub(super) fn errors(backend: &dyn Backend, problem: MoeProblem, kernel: &Kernel) -> Result<[f64; 2]> {
    let problem = MoeProblem { token: TOKENS, expert: 1, ..problem };
    let (MoeProblem { model_dim, inter_dim, topk, dtype, .. }, shape) = (problem, problem.expert_shape());
    // Only a token's first slot leads to the expert.
    let ids: Vec<i32> = (0..TOKENS * topk).map(|slot| if slot % topk == 0 { 0 } else { -1 }).collect();
    let gains = vec![1.0_f32; ids.len()];
    let (topk_ids, topk_weight) = (upload(backend, &ids)?, upload(backend, &gains)?);
    let x = random(backend, TOKENS * model_dim * dtype.bytes(), Random::Normal(dtype, 1.0), 30)?;
    let run = |weights: &MoeWeights| -> Result<Vec<f32>> {
        let plan = backend.plan(&Spec::Moe(weights.spec(problem)), kernel)?;
        let (mut out, mut workspace) = (backend.alloc(x.mem().len())?, backend.alloc(plan.workspace_bytes())?);
        let args = MoeArgs {
            x: x.mem(),
            weights: weights.packed(),
            topk_weight: topk_weight.mem(),
            topk_ids: topk_ids.mem(),
            filter: None,
            out: out.mem_mut(),
            workspace: workspace.mem_mut(),
        };
        plan.run(Stream::DEFAULT, Args::Moe(args, None, Stages::Both))?;
        Ok(dtype.decode(&download(backend, out.mem())?))
    };

    let mut intermediate = vec![0.0; ids.len() * inter_dim];
    for first in (0..inter_dim).step_by(model_dim) {
        let (copied, width) = (
            run(&MoeWeights::with_down(backend, shape, copying(backend, shape, first)?)?)?,
            model_dim.min(inter_dim - first),
        );
        for (slots, copied) in intermediate.chunks_mut(topk * inter_dim).zip(copied.chunks(model_dim)) {
            slots[first..first + width].copy_from_slice(&copied[..width]);
        }
    }
    let weights = MoeWeights::new(backend, shape)?;
    let (spec, unpacked) = (weights.spec(problem), weights.unpacked());
    let layer = reference::Moe { spec: &spec, weights: &unpacked, bias1: None, bias2: None, filter: &[] };
    let product: reference::Product<'_> = &|matrix, vectors| backend.harness().product(matrix, vectors);
    let first_slots = |all: &[f32]| all.chunks(inter_dim).step_by(topk).flatten().copied().collect::<Vec<_>>();
    let first = layer.stage1(product, &dtype.decode(&download(backend, x.mem())?), &gains, &ids)?;
    let second = layer.stage2(product, &intermediate, &gains, &ids)?;
    Ok([
        err_ratio(&first_slots(&intermediate), &first_slots(&layer.as_stored(&first))),
        err_ratio(&run(&weights)?, &second),
    ])
}

/// A down matrix whose row `r` picks column `first + r` of the intermediate.
fn copying(backend: &dyn Backend, shape: ExpertShape, first: usize) -> Result<Stack> {
    let (scheme, (code_bytes, scale_bytes)) = (shape.scheme(), shape.down_bytes());
    let (bits, [zero, one]) = (scheme.element.describe().bits, [0.0, 1.0].map(|value| scheme.element.encode(value)));
    // Only INT4's zero has bits that are set.
    let mut codes = vec![zero as u8 * 0x11; code_bytes];
    for (row, column) in codes.chunks_mut(scheme.row_bytes(shape.inter_dim)).zip(first..shape.inter_dim) {
        let change = ((zero ^ one) << (column * bits % 8)).to_le_bytes();
        row[column * bits / 8..].iter_mut().zip(change).for_each(|(byte, change)| *byte ^= change);
    }
    let scales: Vec<u8> = scheme.scale.encode(1.0).into_iter().cycle().take(scale_bytes).collect();
    Ok(Stack {
        codes: upload(backend, &codes)?,
        scales: (!scales.is_empty()).then(|| upload(backend, &scales)).transpose()?,
        global_scales: shape.format.has_global_scale().then(|| upload(backend, &[1.0_f32])).transpose()?,
    })
}
