//! Which of a model's layers must be tuned, on tilehone's targets and on AMD's.

use std::ops::RangeInclusive;

use tilehone_core::{Activation, ActivationFormat, Error, Problem, Result};
use tilehone_models::{Engine, Gating, Layer, Model, Role, Scheme, Shape};
use tilehone_tables::Key;
use tilehone_tables::amd::Rules;

use super::aiter_keys;
use super::demand::{Demand, Need, Routing, Tokens};
use super::report::Gap;

/// The AMD architecture whose spellings a list has when no target is named.
const USUAL_GFX: &str = "gfx950";
/// Below this many tokens, AITER leaves the activations of gpt-oss's MXFP4 experts in 16 bits.
const SWIGLU_FP4_TOKENS: usize = 256;

/// How much of a model is wanted.
#[derive(Debug, Clone, Copy)]
pub struct Scope {
    /// The most tokens in one rank's batch.
    pub max_tokens: usize,
    /// Whether every layer needs rows, even 16-bit and batched ones, routers and the output layer.
    pub all_layers: bool,
}

impl Scope {
    fn demand(self, layer: &Layer, key: Key, part: RangeInclusive<usize>) -> Demand {
        let most = self.max_tokens.saturating_mul(layer.rows_per_token).min(*part.end());
        let top_row = layer.top_row(self.max_tokens).min(most.next_power_of_two());
        Demand::new(layer.name, key, Tokens::Every { range: *part.start()..=most, top_row })
    }
}

/// The keys whose rows cover a model: AITER's for ATOM, and otherwise tilehone's.
pub fn keys_to_tune(model: &Model, scope: Scope) -> Result<Vec<Key>> {
    let (demands, rules) = match model.engine {
        Engine::Atom => (for_aiter(model, scope, USUAL_GFX, &mut Vec::new())?, Some(Rules::default())),
        _ => (for_tilehone(model, scope)?, None),
    };
    let keys = |demand: &Demand| {
        let Tokens::Every { range, .. } = &demand.tokens else { return Vec::new() };
        demand.keys_that_close(&[Gap { from: *range.start(), to: *range.end(), step: "", why: String::new() }], rules)
    };
    Ok(demands.iter().filter(|demand| demand.need >= Need::Listed).flat_map(keys).collect())
}

/// A layer's key at one token: tilehone's if a kernel runs it, and otherwise AITER's, if that has a table for it.
pub fn key_of(model: &Model, layer: &Layer) -> Option<Key> {
    match &layer.problem {
        Ok(problem) => Some(Key::from(problem)),
        Err(_) => aiter_keys::key(model, layer, USUAL_GFX, ActivationFormat::Mxfp8).ok(),
    }
}

pub(super) fn for_tilehone(model: &Model, scope: Scope) -> Result<Vec<Demand>> {
    let layers = model.tunable(scope.all_layers);
    if layers.is_empty() {
        return Err(Error::Input(if model.layers.iter().any(|layer| layer.runs_as().is_ok()) {
            "tilehone runs only 16-bit or batched layers of this model as it is stored, and those need no rows; \
             --all-layers takes them too, and --weights names another format"
                .into()
        } else {
            "tilehone runs no layer of this model as it is stored; --weights names another format".into()
        }));
    }
    let is_mixed = !scope.all_layers && layers.iter().any(|(layer, problem)| is_basic(layer, problem));
    let demand = |(layer, problem): &(&Layer, Problem)| {
        let most = layer.most_tokens.filter(|_| layer.declined.is_none()).unwrap_or(usize::MAX);
        let need = if is_mixed && !is_basic(layer, problem) { Need::Listed } else { Need::Required };
        Demand { need, ..scope.demand(layer, Key::from(problem), 1..=most) }
    };
    Ok(layers.iter().map(demand).collect())
}

/// Whether release 0.1 ran such a layer. Where a model has one, its other layers need no rows, so that the tables which
/// covered it then still do.
fn is_basic(layer: &Layer, problem: &Problem) -> bool {
    match problem {
        Problem::Gemm(_) => layer.weights == Scheme::Fp8,
        Problem::Moe(moe) => {
            matches!(layer.weights, Scheme::Fp8 | Scheme::Mxfp4 | Scheme::Mxfp8)
                && matches!(moe.activation, Activation::Silu | Activation::Gelu | Activation::Swiglu)
        }
    }
}

pub(super) fn for_aiter(model: &Model, scope: Scope, gfx: &str, notes: &mut Vec<String>) -> Result<Vec<Demand>> {
    let mut demands = Vec::new();
    let mut unchecked: Vec<(String, Vec<&str>)> = Vec::new();
    // With AITER, engines run the matrices that they derive on kernels that have no table.
    for layer in model.layers.iter().filter(|layer| !layer.is_derived) {
        let is_batched = matches!(layer.shape, Shape::Batched { .. });
        if layer.role == Role::Auxiliary && !is_batched && !scope.all_layers {
            continue;
        }
        let is_optional = is_batched || (layer.experts.is_none() && layer.weights == Scheme::Unquantized);
        for (activations, part) in activations(model, layer, notes) {
            match aiter_keys::key(model, layer, gfx, activations) {
                Ok(_) if *part.start() > scope.max_tokens.saturating_mul(layer.rows_per_token) => {}
                Ok(key) => demands.push(Demand {
                    need: if scope.all_layers || !is_optional { Need::Required } else { Need::Optional },
                    routing: routing(model, layer),
                    ..scope.demand(layer, key, part)
                }),
                Err(reason) => match unchecked.iter_mut().find(|(other, _)| *other == reason) {
                    Some((_, names)) => names.push(layer.name),
                    None => unchecked.push((reason, vec![layer.name])),
                },
            }
        }
    }
    let unchecked =
        unchecked.into_iter().map(|(reason, names)| format!("not checked: {} ({reason})", names.join(", ")));
    let unchecked: Vec<String> = unchecked.collect();
    if !unchecked.is_empty() && !demands.iter().any(|demand| demand.need == Need::Required) {
        let problem = "AITER has tables for no quantised layer of this model; --weights names another format";
        return Err(Error::Input(format!("{problem}\nnote: {}", unchecked.join("\nnote: "))));
    }
    notes.extend(unchecked);
    Ok(demands)
}

/// What AITER quantises a layer's tokens to, for each range of token counts. Only MX experts have a choice.
fn activations(
    model: &Model,
    layer: &Layer,
    notes: &mut Vec<String>,
) -> Vec<(ActivationFormat, RangeInclusive<usize>)> {
    use ActivationFormat::{Mxfp4, Mxfp8, Unquantized};

    let always = |format| vec![(format, 1..=usize::MAX)];
    let Some(experts) = &layer.experts else { return always(Mxfp8) };
    match (experts.activations, &layer.weights, model.engine, &experts.gating) {
        (Some(named), ..) => always(named),
        (None, Scheme::Mxfp4, Engine::Atom, Gating::Situ) => always(Unquantized),
        (None, Scheme::Mxfp4, Engine::Atom, Gating::Swiglu) => {
            vec![(Unquantized, 1..=SWIGLU_FP4_TOKENS - 1), (Mxfp4, SWIGLU_FP4_TOKENS..=usize::MAX)]
        }
        (None, Scheme::Mxfp4, Engine::Atom, _) => always(Mxfp4),
        (None, Scheme::Mxfp4, ..) => {
            notes.push(
                "assuming 8-bit activations; unless the engine interleaves gate and up, AITER quantises to FP4 for \
                 MXFP4 experts, which --activations mxfp4 checks"
                    .into(),
            );
            always(Mxfp8)
        }
        (None, ..) => always(Mxfp8),
    }
}

fn routing(model: &Model, layer: &Layer) -> Routing {
    match &layer.experts {
        Some(experts) if experts.is_parallel && experts.fused_shared > 0 => Routing::MaskedWithColumn,
        Some(experts) if experts.is_parallel && model.engine == Engine::Atom => Routing::Masked,
        Some(experts) if experts.is_parallel => Routing::MaskedAsExpected,
        _ => Routing::Local,
    }
}
