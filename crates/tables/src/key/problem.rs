//! The translation between keys and the problems that we run.

use tilehone_core::{
    Activation, ActivationFormat, Dtype, Element, Error, GemmProblem, MoeProblem, Problem, Result, WeightFormat,
    WeightLayout,
};

use super::{FNUZ, FP8, Key};
use crate::Family;

const BF16: &str = Element::Bf16.describe().aiter_dtype;
const F16: &str = Element::F16.describe().aiter_dtype;

/// The column whose cell we cannot run, and what we do instead, as a clause that follows "tilehone".
type Refusal = (&'static str, String);

impl Key {
    /// The problem that we run for this key. The error says why there is none.
    pub fn problem(&self) -> Result<Problem> {
        if !self.family.is_ours() {
            let (family, ours) = (self.family, Family::our_names());
            return Err(Error::Unsupported(format!("tilehone has no kernels for the {family} family; it runs {ours}")));
        }
        let problem = self.refuse_fnuz().and_then(|()| match self.family {
            Family::Fmoe => self.moe().map(Problem::Moe),
            _ => self.gemm().map(Problem::Gemm),
        });
        let refuse = |(column, why): Refusal| format!("{column} is {}, but tilehone {why}", self.cell(column));
        let problem = problem.map_err(|refusal| Error::Unsupported(refuse(refusal)))?;
        problem.validate().map(|()| problem)
    }

    /// The problem of the same sizes whose weights are in `format`, whatever the key says of them. Experts keep their
    /// activations if the format runs with those.
    pub fn problem_in(&self, format: WeightFormat) -> Result<Problem> {
        let cannot = |layers| Error::Unsupported(format!("{layers} cannot have {} weights", format.name()));
        let problem = if self.family == Family::Fmoe {
            let (usual, named) =
                (format.activations().first().ok_or_else(|| cannot("experts"))?, self.cell("q_dtype_a"));
            let mut known = format.activations().iter().map(|&activations| activation_dtype(activations, Dtype::Bf16));
            let activations = known.find(|name| *name == named).unwrap_or(activation_dtype(*usual, Dtype::Bf16));
            let description = format.describe();
            let key = self.with("q_dtype_w", description.scheme.element.describe().aiter_dtype)?;
            key.with("q_type", description.aiter_quant_types[0])?.with("q_dtype_a", activations)?.problem()?
        } else if matches!(self.family.token_column(), Some("M" | "m")) {
            Problem::Gemm(self.gemm_of(format.describe().linear.ok_or_else(|| cannot("linear layers"))?))
        } else {
            self.problem()?
        };
        problem.validate().map(|()| problem)
    }

    /// The key as we write it. Several spellings mean one problem of ours: a 16-bit GEMM's bias and types select no
    /// other main loop, and neither does a scale per tensor.
    pub(crate) fn into_ours(self) -> Self {
        let has_synonyms = matches!(self.family, Family::Bf16 | Family::Fmoe);
        has_synonyms.then(|| self.problem().ok()).flatten().map_or(self, |problem| Self::from(&problem))
    }

    fn cell(&self, column: &str) -> &str {
        self.get(column).unwrap_or_default()
    }

    fn refuse_fnuz(&self) -> std::result::Result<(), Refusal> {
        let column = ["q_dtype_w", "q_dtype_a"].into_iter().find(|column| self.cell(column) == FNUZ);
        column.map_or(Ok(()), |column| {
            Err((column, format!("does not run FNUZ, the FP8 of AMD's gfx942; it runs {FP8}")))
        })
    }

    fn dtype(&self) -> std::result::Result<Dtype, Refusal> {
        match self.cell("dtype") {
            BF16 => Ok(Dtype::Bf16),
            F16 => Ok(Dtype::F16),
            _ => Err(("dtype", format!("runs only {BF16} and {F16}"))),
        }
    }

    fn gemm(&self) -> std::result::Result<GemmProblem, Refusal> {
        let weights = match self.family {
            Family::A8w8 if self.cell("q_dtype_w") != FP8 => return Err(("q_dtype_w", format!("runs only {FP8}"))),
            Family::A8w8 => WeightFormat::Fp8Channel,
            Family::Bf16 => self.refuse_16_bit_options().map(|()| WeightFormat::Unquantized)?,
            Family::Bf16Batched => WeightFormat::Unquantized,
            _ => WeightFormat::Fp8,
        };
        Ok(self.gemm_of(weights))
    }

    fn gemm_of(&self, weights: WeightFormat) -> GemmProblem {
        let is_shuffled = self.family == Family::BlockscalePreshuffled && weights == WeightFormat::Fp8;
        let layout = if is_shuffled { WeightLayout::Preshuffled } else { WeightLayout::Plain };
        let [batch, n, k] = [["B", "b"], ["N", "n"], ["K", "k"]]
            .map(|[upper, lower]| self.size(upper).or(self.size(lower)).unwrap_or(1));
        GemmProblem { m: self.tokens, n, k, layout, weights, batch }
    }

    fn refuse_16_bit_options(&self) -> std::result::Result<(), Refusal> {
        if self.cell("scaleAB") == "1" {
            return Err(("scaleAB", format!("runs weights with scales in the {} family", Family::A8w8)));
        }
        if self.cell("bpreshuffle") == "1" {
            return Err(("bpreshuffle", "reads 16-bit weights only as they are stored".into()));
        }
        let tokens = dtype_name(self.dtype()?);
        if ![tokens, dtype_name(Dtype::F32)].contains(&self.cell("outdtype")) {
            return Err(("outdtype", format!("gives only {tokens} or torch.float32 from {tokens}")));
        }
        Ok(())
    }

    fn moe(&self) -> std::result::Result<MoeProblem, Refusal> {
        let size = |column| self.size(column).unwrap_or(0);
        if self.cell("use_g1u1") == "0" {
            return Err(("use_g1u1", "runs only gated experts, with use_g1u1=1".into()));
        }
        let is_gate = |activation: &Activation| self.cell("act_type") == format!("ActivationType.{activation:?}");
        let activation = Activation::ALL.into_iter().find(is_gate).ok_or_else(|| {
            ("act_type", format!("runs only {}", Activation::ALL.map(|gate| format!("{gate:?}")).join(", ")))
        })?;
        let (dtype, weights) = (self.dtype()?, weight_format(self.cell("q_dtype_w"), self.cell("q_type"))?);
        let is_named = |format: &&ActivationFormat| match format {
            ActivationFormat::Unquantized => matches!(self.cell("q_dtype_a"), BF16 | F16),
            &&other => activation_dtype(other, dtype) == self.cell("q_dtype_a"),
        };
        let Some(&activations) = weights.activations().iter().find(is_named) else {
            let names: Vec<_> = weights.activations().iter().map(|&format| activation_dtype(format, dtype)).collect();
            return Err(("q_dtype_a", format!("runs these weights only with {}", names.join(" or "))));
        };
        Ok(MoeProblem {
            token: self.tokens,
            model_dim: size("model_dim"),
            inter_dim: size("inter_dim"),
            expert: size("expert"),
            topk: size("topk"),
            activation,
            dtype,
            activations,
            weights,
            doweight_stage1: self.cell("doweight_stage1") == "1",
        })
    }
}

/// The format of experts that AITER spells so.
fn weight_format(dtype: &str, quant_type: &str) -> std::result::Result<WeightFormat, Refusal> {
    let Some(element) = Element::ALL.into_iter().find(|element| element.describe().aiter_dtype == dtype) else {
        let known = Element::ALL.map(|element| element.describe().aiter_dtype).join(", ");
        return Err(("q_dtype_w", format!("runs only experts in {known}")));
    };
    let usual = if element == Element::F16 { Element::Bf16 } else { element };
    let formats = || WeightFormat::of_experts().filter(|format| format.scheme().element == usual);
    let group = quant_type.strip_prefix("QuantType.").unwrap_or_default();
    formats().find(|format| format.describe().aiter_quant_types.contains(&group)).ok_or_else(|| {
        let groups: Vec<_> = formats().map(|format| format.describe().aiter_quant_types[0]).collect();
        ("q_type", format!("runs {} experts only with {} scales", element.describe().label, groups.join(" or ")))
    })
}

const fn dtype_name(dtype: Dtype) -> &'static str {
    match dtype {
        Dtype::Bf16 => BF16,
        Dtype::F16 => F16,
        Dtype::F32 => "torch.float32",
    }
}

fn activation_dtype(format: ActivationFormat, dtype: Dtype) -> &'static str {
    format.scheme().map_or(dtype_name(dtype), |scheme| scheme.element.describe().aiter_dtype)
}

impl From<&Problem> for Key {
    fn from(problem: &Problem) -> Self {
        let family = Family::of(problem);
        let shape = match *problem {
            Problem::Gemm(GemmProblem { n, k, batch, .. }) => match family {
                Family::A8w8 => format!(",{n},{k},{FP8},"),
                Family::Bf16 => format!(",{n},{k},0,{BF16},{BF16},0,0,"),
                _ if batch > 1 => format!("{batch},,{n},{k},"),
                _ => format!(",{n},{k},"),
            },
            Problem::Moe(moe) => {
                let weights = moe.expert_shape().scheme().element.describe().aiter_dtype;
                let scales = moe.weights.describe().aiter_quant_types[0];
                let MoeProblem { model_dim, inter_dim, expert, topk, activation, .. } = moe;
                let (dtype, activations) = (dtype_name(moe.dtype), activation_dtype(moe.activations, moe.dtype));
                format!(
                    ",{model_dim},{inter_dim},{expert},{topk},ActivationType.{activation:?},{dtype},{activations},\
                     {weights},QuantType.{scales},1,{},",
                    u8::from(moe.doweight_stage1)
                )
            }
        };
        Self { family, shape, tokens: problem.tokens() }
    }
}
