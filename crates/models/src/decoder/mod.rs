//! The layers of a decoder, from its config's fields.

mod attention;
mod builder;
mod feed_forward;
mod linear;
mod recurrent;

use tilehone_core::Result;

use self::builder::Builder;
use self::linear::{Axis, Linear, Precision};
use crate::architecture::{Family, HELP};
use crate::config::{Config, whole};
use crate::deployment::Deployment;
use crate::layer::Model;

/// Fields that announce layers for which only some families have a rule, with those families.
const SPECIAL_FIELDS: [(&str, &str, &[Family]); 5] = [
    ("mamba_d_state", "state-space layers", &[]),
    ("ssm_state_size", "state-space layers", &[Family::NemotronH]),
    ("linear_attn_config", "delta attention layers", &[Family::KimiK3, Family::Glm5Next]),
    ("intermediate_size_mlp", "interleaved dense layers", &[Family::Llama4]),
    ("hidden_size_per_layer_input", "per-layer embeddings", &[]),
];

/// Where a decoder layer mixes tokens.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mixer {
    Attention,
    Recurrent,
    None,
}

impl Config {
    /// The layers that one rank of `deployment` runs.
    ///
    /// # Errors
    /// If the architecture is unknown, a field is missing or unusable, or a parallel degree does not divide a size.
    /// The message names the field.
    pub fn layers(&self, deployment: &Deployment) -> Result<Model> {
        let mut builder = Builder::new(self, deployment)?;
        if !deployment.any_architecture {
            refuse_special_fields(&builder)?;
        }
        // Each kind of module gets a pass of its own, which keeps it together in outputs.
        let passes: [fn(&mut Builder<'_>) -> Result<()>; 4] = [
            |builder| if mixer(builder)? == Mixer::Attention { attention::add(builder) } else { Ok(()) },
            |builder| if mixer(builder)? == Mixer::Recurrent { recurrent::add(builder) } else { Ok(()) },
            feed_forward::add_dense,
            feed_forward::add_mixture,
        ];
        for pass in passes {
            for layer in 0..builder.depth {
                builder.fields.layer = layer;
                pass(&mut builder)?;
            }
        }
        builder.fields.layer = builder.depth;
        feed_forward::check_flags(&builder)?;
        add_draft_layer(&mut builder)?;
        add_output_layer(&mut builder)?;
        if builder.fields.anywhere("vision_config").is_some() {
            builder.model.left_out.push("vision tower");
        }
        Ok(builder.finish())
    }
}

fn refuse_special_fields(builder: &Builder<'_>) -> Result<()> {
    let fields = &builder.fields;
    let refuse =
        |field, layers| Err(fields.error(field, format_args!("announces {layers}, whose shapes are unknown\n{HELP}")));
    for (field, layers, families) in SPECIAL_FIELDS {
        if fields.is_set(field) && !families.contains(&builder.family) {
            return refuse(field, layers);
        }
    }
    if fields.list("attn_type_list")?.iter().any(|kind| whole(kind) != Some(1)) {
        return refuse("attn_type_list", "lightning attention layers");
    }
    Ok(())
}

fn mixer(builder: &Builder<'_>) -> Result<Mixer> {
    let fields = &builder.fields;
    let is_recurrent = match builder.family {
        Family::NemotronH => {
            return Ok(match recurrent::hybrid_block(builder)? {
                'M' => Mixer::Recurrent,
                '*' => Mixer::Attention,
                _ => Mixer::None,
            });
        }
        // Kimi counts these layers from 1.
        Family::KimiK3 => {
            let listed = fields.get("linear_attn_config").and_then(|settings| settings["kda_layers"].as_array());
            listed.into_iter().flatten().any(|layer| whole(layer) == Some(fields.layer + 1))
        }
        _ => match fields.item("layer_types")? {
            Some(kind) if kind == "linear_attention" => true,
            Some(kind) if kind.as_str().is_some_and(|kind| kind.contains("attention")) => false,
            Some(_) if builder.deployment.any_architecture => false,
            Some(kind) => {
                let problem = format_args!("has {:.40}, whose shapes are unknown\n{HELP}", kind.to_string());
                return Err(fields.error("layer_types", problem));
            }
            None => {
                fields.is_set("linear_num_value_heads")
                    && !(fields.layer + 1).is_multiple_of(fields.size_or("full_attention_interval", 4)?)
            }
        },
    };
    Ok(if is_recurrent { Mixer::Recurrent } else { Mixer::Attention })
}

/// The projections in front of the layer that drafts tokens for speculative decoding, which transformers does not load.
fn add_draft_layer(builder: &mut Builder<'_>) -> Result<()> {
    let (fields, hidden) = (&builder.fields, builder.hidden);
    if fields.count(fields.spelling(&["num_nextn_predict_layers", "mtp_num_hidden_layers"]))? == 0 || !builder.fuses() {
        return Ok(());
    }
    if builder.family == Family::DeepseekV41 {
        builder.note("the draft model's own layers are not listed".into());
    } else if fields.is_set("o_lora_rank") && fields.is_set("hc_mult") {
        let rows_per_token = fields.size("hc_mult")?;
        builder.linear(Linear::new("mtp.e_proj", hidden, hidden))?;
        builder.linear(Linear { rows_per_token, ..Linear::new("mtp.h_proj", hidden, hidden) })?;
    } else {
        builder.model.left_out.push("mtp.eh_proj");
    }
    Ok(())
}

fn add_output_layer(builder: &mut Builder<'_>) -> Result<()> {
    /// Engines pad the vocabulary to a multiple of this before they shard it.
    const VOCABULARY_MULTIPLE: usize = 64;

    let vocabulary = builder.fields.count("vocab_size")?;
    if vocabulary == 0 {
        builder.model.left_out.push("lm_head");
        return Ok(());
    }
    let slices = builder.ranks.mlp;
    let share = (1..=VOCABULARY_MULTIPLE).find(|share| (share * slices).is_multiple_of(VOCABULARY_MULTIPLE));
    let multiple = share.filter(|_| builder.fuses()).unwrap_or(1);
    let is_tied = builder.fields.anywhere("tie_word_embeddings").is_some_and(|tied| tied == true);
    let precision = if is_tied { Precision::Unquantized } else { Precision::Small };
    let head = Linear::new("lm_head", Axis { whole: vocabulary, slices, multiple }, builder.hidden).with(precision);
    // Most of SGLang's models then use the embedding itself. Granite's keeps a layer that shares its weights.
    builder.linear(Linear { bypasses_sglangs_layers: is_tied && builder.family != Family::Granite, ..head })
}
