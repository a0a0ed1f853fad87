//! Routing. It is little work beside the experts', so the reference does it.

use tilehone_core::{Mem, Place, Result, RouteArgs, Router, reference};

use crate::convert;
use crate::pool::{ELEMENT_WORK, Pool, rows_per_job};

pub fn route(pool: &Pool, router: &Router, tokens: usize, args: RouteArgs<'_>) -> Result<()> {
    router.check(tokens, &args, Place::Host)?;
    let (weights, ids) = (args.topk_weight.host("topk_weight")?, args.topk_ids.host("topk_ids")?);
    fill(pool, router, args.logits, [args.bias, args.padding], weights, ids)
}

/// Routes operands whose sizes have been checked. `others` are the bias and the padding.
pub fn fill(
    pool: &Pool,
    router: &Router,
    logits: Mem<'_>,
    others: [Option<Mem<'_>>; 2],
    weights: &mut [f32],
    ids: &mut [i32],
) -> Result<()> {
    let [bias, padding] = others.map(|given| given.unwrap_or(Mem::Host(&[])));
    let (logits, bias) = (logits.host::<u8>("logits")?, bias.host("bias")?);
    let (batch, work) = (rows_per_job(router.experts), weights.len() * router.experts * ELEMENT_WORK);
    let slots = weights.chunks_mut(batch * router.topk).zip(ids.chunks_mut(batch * router.topk));
    pool.run(work, logits.chunks(batch * router.row_bytes()).zip(slots), |(logits, (weights, ids))| {
        let mut values = vec![0.0; router.experts];
        let chosen = logits.chunks(router.row_bytes()).flat_map(|row| {
            convert::widen(router.dtype, row, &mut values);
            reference::route(router, &values, bias)
        });
        for ((expert, gain), (weight, id)) in chosen.zip(weights.iter_mut().zip(ids)) {
            (*weight, *id) = (gain, expert as i32);
        }
    });
    let rows = weights.chunks_mut(router.topk).zip(ids.chunks_mut(router.topk));
    for ((weights, ids), _) in rows.zip(padding.host::<u8>("padding")?).filter(|&(_, &is_padding)| is_padding != 0) {
        weights.fill(0.0);
        ids.fill(-1);
    }
    Ok(())
}
