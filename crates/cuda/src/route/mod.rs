//! Routing, as a launch of its own. The MoE's kernel for few tokens includes `choose.cuh` instead.

use tilehone_core::{Result, RouteArgs, Router, Stream};

use crate::runtime::args::kernel_struct;
use crate::runtime::{Context, Function, Geometry, Pointer, Source};

/// One warp for each of an SM's schedulers.
const WARPS: usize = 4;

kernel_struct! {
    /// See `route.cu`.
    pub struct Args<'a> {
        logits: Pointer<'a>, bias: Pointer<'a>, padding: Pointer<'a>, weights: Pointer<'a>, ids: Pointer<'a>,
        token_count: usize, scale: f32,
    }
}

/// Defines the macros of `choose.cuh`.
pub fn define(router: &Router, source: Source) -> Source {
    source
        .define("CHOICES", router.experts)
        .define("LOGIT_TYPE", router.dtype as usize)
        .define("TOPK", router.topk)
        .define("SCORING", router.score as usize)
        .define("BIASED", router.biased)
        .define("EXPERT_GROUPS", router.groups)
        .define("TOPK_GROUPS", router.topk_groups)
        .define("RENORMALIZE", router.renormalize)
}

pub fn source(router: &Router) -> Source {
    define(router, Source::new::<Args>("route", include_str!("route.cu"))).define("WARPS", WARPS)
}

pub fn load(context: &'static Context, router: &Router) -> Result<Function> {
    context.function(&source(router))?.beside_big_kernels()
}

pub fn launch(kernel: Function, stream: Stream, args: &Args<'_>) -> Result<()> {
    let geometry = Geometry::new(args.token_count.div_ceil(WARPS), 32 * WARPS);
    if args.token_count == 0 { Ok(()) } else { kernel.launch(stream, &geometry, &[], args) }
}

pub fn run(
    context: &'static Context,
    stream: Stream,
    router: &Router,
    tokens: usize,
    args: &RouteArgs<'_>,
) -> Result<()> {
    router.check(tokens, args, context.place())?;
    let args = Args {
        logits: context.pointer("logits", args.logits, router.dtype.bytes())?,
        bias: context.pointer("bias", args.bias, 4)?,
        padding: context.pointer("padding", args.padding, 1)?,
        weights: context.pointer("topk_weight", args.topk_weight.as_mem(), 4)?,
        ids: context.pointer("topk_ids", args.topk_ids.as_mem(), 4)?,
        token_count: tokens,
        scale: router.scale,
    };
    launch(load(context, router)?, stream, &args)
}
