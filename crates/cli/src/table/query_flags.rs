//! One query from flags: there is a flag for each key column of each family.

use std::collections::BTreeMap;

use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};
use tilehone_core::{Error, Result};
use tilehone_tables::{Family, Key};

const INT4: [&str; 2] = ["int4", "i4"];

/// The cells that were given, by their flags' names.
pub struct QueryFlags(BTreeMap<String, String>);

fn flag(column: &str) -> String {
    column.to_ascii_lowercase().replace('_', "-")
}

/// Each column once, in its first family's spelling, with that family.
fn columns() -> Vec<(&'static str, Family)> {
    let mut columns: Vec<(&str, Family)> = Vec::new();
    for family in Family::ALL {
        for &column in family.key_columns() {
            if !columns.iter().any(|(seen, _)| seen.eq_ignore_ascii_case(column)) {
                columns.push((column, family));
            }
        }
    }
    columns
}

impl Args for QueryFlags {
    fn augment_args(command: Command) -> Command {
        command.args(columns().into_iter().map(|(column, family)| {
            let arg = Arg::new(column).long(flag(column)).value_name("VALUE").allow_negative_numbers(true);
            let arg = arg.help_heading("One query (any key column of the family is a flag)").conflicts_with("queries");
            let arg = if flag(column) == column { arg } else { arg.alias(column) };
            let arg = match column.as_bytes() {
                &[letter @ (b'M' | b'N' | b'K')] => {
                    arg.short(char::from(letter)).short_alias(char::from(letter | 0x20))
                }
                _ => arg,
            };
            arg.help(help(column)).hide(!family.is_ours())
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

fn help(column: &str) -> &'static str {
    match column {
        "M" | "token" => "Tokens",
        "N" => "Outputs per token",
        "K" => "Inputs per token",
        "B" => "Matrices in a batch",
        "bias" => "Whether a 16-bit GEMM has one; only AITER keys on it [default: 0]",
        "outdtype" => "A 16-bit GEMM's result; only AITER keys on it [default: --dtype]",
        "scaleAB" | "bpreshuffle" => "Only AITER runs a 16-bit GEMM with this [default: 0]",
        "model_dim" => "The hidden size",
        "inter_dim" => "An expert's width",
        "expert" => "Local experts",
        "topk" => "Experts per token",
        "act_type" => "silu, gelu, gelu_tanh, swiglu or situv2 [default: silu]",
        "dtype" => "bf16 or fp16 [default: bf16]",
        "q_dtype_a" => "fp8, fp4 or bf16 [default: that of the weights; --dtype for int4 and NVFP4]",
        "q_dtype_w" => "fp8, fp4, int4 or bf16 [default: fp8]",
        "q_type" => "per_1x128, per_1x32, per_1x16 (NVFP4), per_Token or No [default: the usual one for the weights]",
        "use_g1u1" => "Whether experts are gated [default: 1]",
        "doweight_stage1" => "Whether routing weights apply before the activation [default: 0]",
        _ => "",
    }
}

impl FromArgMatches for QueryFlags {
    fn from_arg_matches(matches: &ArgMatches) -> std::result::Result<Self, clap::Error> {
        let given = |(column, _)| matches.get_one::<String>(column).map(|cell| (flag(column), cell.clone()));
        Ok(Self(columns().into_iter().filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> std::result::Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

impl QueryFlags {
    /// The key in `family`; without one, of a MoE if a flag is a MoE's and otherwise of a block-scale GEMM.
    pub fn key(&self, family: Option<Family>) -> Result<Key> {
        let is_moe =
            ["token", "model-dim", "inter-dim", "expert", "topk"].iter().any(|&name| self.0.contains_key(name));
        let family = family.unwrap_or(if is_moe { Family::Fmoe } else { Family::Blockscale });
        let names: Vec<String> = family.key_columns().iter().map(|column| flag(column)).collect();
        if let Some(stray) = self.0.keys().find(|name| !names.contains(name)) {
            return Err(Error::Input(format!("--{stray} is no part of the key of {family}")));
        }
        let cells: Option<Vec<&str>> = names.iter().map(|name| self.cell(name)).collect();
        let missing = || {
            let flags: String =
                names.iter().filter(|name| self.cell(name).is_none()).map(|name| format!(" --{name}")).collect();
            Error::Input(format!("a query of {family} also needs{flags}; or give a file of them with --queries"))
        };
        Key::new(family, cells.ok_or_else(missing)?)
    }

    fn cell(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).or_else(|| match name {
            "act-type" => Some("silu"),
            "dtype" => Some("bf16"),
            "outdtype" => self.cell("dtype"),
            "q-dtype-w" => Some("fp8"),
            "q-dtype-a" if self.has("q-dtype-w", &INT4) || self.has("q-type", &["1x16"]) => self.cell("dtype"),
            "q-dtype-a" => self.cell("q-dtype-w"),
            "q-type" if self.has("q-dtype-w", &INT4) || self.has("q-dtype-w", &["fp4", "float4"]) => Some("per_1x32"),
            "q-type" if self.has("q-dtype-w", &["16"]) => Some("No"),
            "q-type" => Some("per_1x128"),
            "use-g1u1" => Some("1"),
            "doweight-stage1" | "bias" | "scaleab" | "bpreshuffle" => Some("0"),
            _ => None,
        })
    }

    /// Whether the flag was given, with one of these pieces in its value.
    fn has(&self, name: &str, pieces: &[&str]) -> bool {
        self.0.get(name).is_some_and(|cell| pieces.iter().any(|piece| cell.to_ascii_lowercase().contains(piece)))
    }
}
