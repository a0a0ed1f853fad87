//! Collects a model's layers: gives each its format and its sizes on one rank, and counts those that are alike.

use std::collections::{BTreeSet, HashSet};

use tilehone_core::{Dtype, Error, Result, WeightLayout};

use super::linear::{Axis, Linear, Precision};
use crate::MAX_SIZE;
use crate::architecture::{Architecture, Family};
use crate::config::Config;
use crate::deployment::{Deployment, Engine, Ranks};
use crate::fields::Fields;
use crate::layer::{Layer, Model, Role, Shape};
use crate::plug_in::{MULTIPLIES_ITSELF, PlugIn};
use crate::quantization::{Kind, Module, Quantization};
use crate::scheme::{Scheme, Stored};
use crate::tensors::{Tensors, Weight};

const MAX_LAYERS: usize = 1024;

pub(super) struct Builder<'a> {
    /// The config's fields, as the decoder layer that is being added sees them.
    pub fields: Fields<'a>,
    pub architecture: Architecture,
    pub family: Family,
    pub deployment: &'a Deployment,
    pub ranks: Ranks,
    pub hidden: usize,
    pub depth: usize,
    pub plug_in: PlugIn<'a>,
    pub model: Model,
    quantization: Option<Quantization>,
    tensors: &'a Tensors,
    /// The paths at which a rule has looked for a tensor.
    sought: HashSet<String>,
    /// The layers that a note of each kind has already named.
    noted: HashSet<(&'static str, &'static str)>,
}

impl<'a> Builder<'a> {
    pub fn new(config: &'a Config, deployment: &'a Deployment) -> Result<Self> {
        let (ranks, engine) = (deployment.ranks()?, deployment.engine);
        let architecture = Architecture::read(config, deployment.any_architecture)?;
        let fields = Fields::new(config)?;
        let hidden = fields.size("hidden_size")?;
        let depth = fields.size("num_hidden_layers")?;
        if depth > MAX_LAYERS {
            return Err(fields.error("num_hidden_layers", format_args!("is {depth}, but must be at most {MAX_LAYERS}")));
        }
        let quantization = Quantization::read(config, &architecture, engine)?;
        let is_quantized = quantization.is_some() || config.tensors.quantized_modules().next().is_some();
        let warnings = Vec::from_iter(Quantization::unrecognized(config, engine));
        let quantization = quantization.filter(|_| warnings.is_empty());
        let dtype = if fields.dtype().is_some_and(|name| name == "float16") { Dtype::F16 } else { Dtype::Bf16 };
        let layout = if engine == Engine::Atom { WeightLayout::Preshuffled } else { deployment.layout };
        let (layers, left_out, notes) = Default::default();
        Ok(Self {
            model: Model { layers, left_out, notes, warnings, is_quantized, engine, dtype, layout },
            plug_in: PlugIn { deployment, tool: quantization.as_ref().map(|known| known.tool), dtype, layout },
            family: architecture.family,
            tensors: &config.tensors,
            sought: HashSet::new(),
            noted: HashSet::new(),
            fields,
            architecture,
            deployment,
            ranks,
            hidden,
            depth,
            quantization,
        })
    }

    /// Whether the engine joins the projections that share an input.
    pub fn fuses(&self) -> bool {
        self.deployment.engine != Engine::Transformers
    }

    /// A field's size, cut into a slice for each of `ranks`.
    pub fn shard(&self, field: &str, ranks: usize) -> Result<Axis> {
        self.cut(field, self.fields.size(field)?, ranks)
    }

    /// A size that comes from `field`, cut into a slice for each of `ranks`.
    pub fn cut(&self, field: &str, whole: usize, ranks: usize) -> Result<Axis> {
        if whole.is_multiple_of(ranks) {
            return Ok(Axis { whole, slices: ranks, multiple: 1 });
        }
        let (tp, dp) = (self.deployment.tp, self.ranks.replicas);
        let flags = if ranks == tp || dp == 1 { format!("--tp {tp}") } else { format!("--tp {tp} with --dp {dp}") };
        Err(self.fields.error(field, format_args!("is {whole}, which {flags} does not divide")))
    }

    /// Adds a linear layer of the present decoder layer: whole, or part by part, as the engine has it.
    pub fn linear(&mut self, linear: Linear) -> Result<()> {
        if self.fuses() {
            return self.add_linear(&linear);
        }
        let apart = |&(name, outputs)| Linear { name, parts: vec![(name, outputs)], multiple: 1, ..linear };
        linear.parts.iter().map(apart).try_for_each(|part| self.add_linear(&part))
    }

    fn add_linear(&mut self, linear: &Linear) -> Result<()> {
        let name = linear.name;
        let parts: Vec<&str> = linear.parts.iter().map(|&(part, _)| part).filter(|&part| part != name).collect();
        let module = self.module(if name == "lm_head" { Kind::Head } else { Kind::Linear }, name, &parts);
        let configured = match linear.precision {
            Precision::Usual | Precision::Small => self.configured(name, &module)?,
            Precision::Unquantized | Precision::Single | Precision::Dequantized => Stored::UNQUANTIZED,
        };

        let (mut n, mut inputs, mut found) = (0_usize, linear.inputs, Vec::new());
        for (path, &(part, mut outputs)) in module.leaves().iter().zip(&linear.parts) {
            if let Some(weight) = self.weight(path, &configured.scheme) {
                outputs = self.corrected(part, "outputs", outputs, weight.outputs)?;
                inputs = self.corrected(part, "inputs", linear.inputs, weight.inputs)?;
                found.extend(weight.scheme.map(|scheme| (part, scheme)));
            }
            n = n.saturating_add(outputs.per_rank());
        }
        // Some checkpoints store the parts already fused.
        if let Some(weight) = self.weight(&module.path, &configured.scheme).filter(|_| found.is_empty()) {
            found.extend(weight.scheme.map(|scheme| (name, scheme)));
        }
        let k = inputs.per_rank();
        if n.max(k) > MAX_SIZE {
            return Err(Error::Input(format!("the config makes {name} {n} x {k}, but no size may pass {MAX_SIZE}")));
        }
        let n = n.next_multiple_of(linear.multiple);

        let stored = match linear.precision {
            Precision::Usual => {
                let stored = self.reconciled(name, configured, &found)?;
                self.served(stored, Kind::Linear)
            }
            Precision::Small => self.reconciled(name, configured, &found)?,
            Precision::Unquantized | Precision::Single | Precision::Dequantized => Stored::UNQUANTIZED,
        };
        let is_small = matches!(linear.precision, Precision::Small | Precision::Unquantized | Precision::Single);
        let is_auxiliary = linear.batch.is_some() || (is_small && stored.scheme == Scheme::Unquantized);
        let shape = linear.batch.map_or(Shape::Gemm { n, k }, |batch| Shape::Batched { batch, n: n / batch, k });
        let role = if is_auxiliary { Role::Auxiliary } else { Role::Main };
        let mut layer =
            Layer { bias: linear.bias, rows_per_token: linear.rows_per_token, ..self.layer(name, shape, role, stored) };
        if linear.precision == Precision::Single {
            layer.declined = Some(format!("{} keeps it in 32 bits", self.deployment.engine));
        } else if linear.bypasses_sglangs_layers && self.deployment.engine == Engine::Sglang {
            layer.declined = Some(MULTIPLIES_ITSELF.into());
        }
        // The draft layer runs only under speculative decoding.
        if name.starts_with("mtp.") || linear.is_absorbed {
            layer.weights_per_token = 0.0;
        }
        self.push(layer);
        Ok(())
    }

    /// Adds a batch of 16-bit matrices that the engine derives from a layer's weights.
    pub fn derived(&mut self, name: &'static str, [batch, n, k]: [usize; 3]) {
        let layer = self.layer(name, Shape::Batched { batch, n, k }, Role::Auxiliary, Stored::UNQUANTIZED);
        self.push(Layer { is_derived: true, ..layer });
    }

    /// A linear layer with no bias, whose weights each token reads once.
    fn layer(&self, name: &'static str, shape: Shape, role: Role, stored: Stored) -> Layer {
        let sizes = match shape {
            Shape::Gemm { n, k } => [1, n, k],
            Shape::Batched { batch, n, k } => [batch, n, k],
            Shape::Moe { .. } => unreachable!("experts are no linear layer"),
        };
        Layer {
            name,
            shape,
            count: 1,
            role,
            bias: false,
            experts: None,
            problem: self.plug_in.linear_problem(sizes, &stored.scheme),
            declined: self.plug_in.declines(shape, &stored),
            most_tokens: self.plug_in.most_tokens(shape, &stored.scheme),
            weights: stored.scheme,
            rows_per_token: 1,
            weights_per_token: sizes.map(|size| size as f64).iter().product(),
            is_derived: false,
        }
    }

    /// Adds a layer, or counts it if an earlier decoder layer has its like.
    pub fn push(&mut self, layer: Layer) {
        let is_alike = |other: &&mut Layer| {
            (other.name, other.shape, &other.weights, &other.problem, &other.declined)
                == (layer.name, layer.shape, &layer.weights, &layer.problem, &layer.declined)
        };
        match self.model.layers.iter_mut().find(is_alike) {
            Some(earlier) => earlier.count += 1,
            None => self.model.layers.push(layer),
        }
    }

    /// The paths of the layer `name` in the present decoder layer.
    pub fn paths(&self, name: &str) -> Vec<String> {
        match name.strip_prefix("mtp.") {
            Some(module) => vec![format!("mtp.0.{module}"), format!("model.layers.{}.{module}", self.depth)],
            None if name == "lm_head" => self.architecture.head_paths(),
            None => self.architecture.paths(self.fields.layer, name),
        }
    }

    pub fn module(&self, kind: Kind, name: &str, parts: &[&str]) -> Module {
        Module { kind, path: self.paths(name), parts: parts.iter().map(|part| self.paths(part)).collect() }
    }

    /// The format that the config gives a module.
    pub fn configured(&mut self, name: &'static str, module: &Module) -> Result<Stored> {
        let Some(quantization) = &self.quantization else { return Ok(Stored::UNQUANTIZED) };
        let stored = quantization.format(module)?;
        if stored.scheme != Scheme::Unquantized
            && !self.noted.contains(&("overlooked", name))
            && let Some(entry) = quantization.overlooked_entry(module)
        {
            self.noted.insert(("overlooked", name));
            let (engine, scheme) = (self.deployment.engine, &stored.scheme);
            self.model.warnings.push(format!(
                "the config excludes {entry:?} from quantisation, but {engine} does not match that entry with {}, \
                 and expects {scheme} there",
                module.leaves()[0][0]
            ));
        }
        Ok(stored)
    }

    /// A module's weight, if the tensors' headers have it.
    pub fn weight(&mut self, spellings: &[String], configured: &Scheme) -> Option<Weight> {
        if self.tensors.is_empty() {
            return None;
        }
        self.sought.extend(spellings.iter().cloned());
        spellings.iter().find_map(|path| self.tensors.weight(path, configured))
    }

    /// An axis with the size that the headers give it.
    pub fn corrected(&mut self, name: &'static str, what: &'static str, axis: Axis, whole: usize) -> Result<Axis> {
        if whole == axis.whole {
            return Ok(axis);
        }
        let found = format!("the tensors give {name} {whole} {what}, where the config gives {}", axis.whole);
        if axis.multiple == 1 && !whole.is_multiple_of(axis.slices) {
            return Err(Error::Input(format!("{found}, and {} ranks cannot share those", axis.slices)));
        }
        if self.noted.insert((what, name)) {
            self.model.warnings.push(format!("{found}; taking the tensors' size"));
        }
        Ok(Axis { whole, ..axis })
    }

    /// The format that the headers give a module's parts, or else the one that the config gives it.
    pub fn reconciled(&mut self, name: &'static str, configured: Stored, found: &[(&str, Scheme)]) -> Result<Stored> {
        let Some((first, scheme)) = found.first() else { return Ok(configured) };
        if let Some((part, other)) = found.iter().find(|(_, other)| other != scheme) {
            return Err(Error::Input(format!(
                "in layer {}, {first} is stored in {scheme} and {part} in {other}, but the engine fuses them",
                self.fields.layer
            )));
        }
        if *scheme == configured.scheme {
            return Ok(configured);
        }
        if scheme.name() != configured.scheme.name() && self.noted.insert(("format", name)) {
            let expected = &configured.scheme;
            self.model.warnings.push(format!(
                "the tensors hold {name} in {scheme}, where the config gives {expected}; taking the tensors' format"
            ));
        }
        Ok(Stored { scheme: scheme.clone(), ..configured })
    }

    /// The format in which a module is served, which `--weights` may name.
    pub fn served(&self, stored: Stored, kind: Kind) -> Stored {
        let Deployment { weights, assume_fp8, engine, .. } = self.deployment;
        match weights {
            Some(scheme) if *scheme == stored.scheme => stored,
            Some(Scheme::Fp8Block32) if kind == Kind::Experts => stored,
            Some(scheme) if kind == Kind::Experts || scheme.suits_linear_layers() => scheme.clone().into(),
            // tilehone.transformers quantises a 16-bit checkpoint while loading it.
            _ if !self.model.is_quantized && (*assume_fp8 || *engine == Engine::Transformers) => Scheme::Fp8.into(),
            _ => stored,
        }
    }

    pub fn note(&mut self, note: String) {
        if !self.model.notes.contains(&note) {
            self.model.notes.push(note);
        }
    }

    /// The model, with warnings of whatever the checkpoint holds that no rule has read.
    pub fn finish(mut self) -> Model {
        let unread: Vec<String> = self.fields.unread_sizes().into_iter().map(|name| self.fields.quoted(name)).collect();
        if !unread.is_empty() {
            let names = unread.join(", ");
            self.model.warnings.push(format!("no rule reads {names}, so layers may be missing or have other sizes"));
        }
        let roots = self.architecture.roots();
        let inside_a_layer = |path: &'a str| {
            let (layer, module) =
                roots.iter().find_map(|root| path.strip_prefix(root)?.strip_prefix("layers.")?.split_once('.'))?;
            (layer.parse::<usize>().ok()? < self.depth && !module.contains("embed")).then_some(module)
        };
        let unsought = self.tensors.quantized_modules().filter(|path| !self.sought.contains(*path));
        let unsought: BTreeSet<String> =
            unsought.filter_map(inside_a_layer).map(|module| module.escape_debug().to_string()).collect();
        if !unsought.is_empty() {
            let names = Vec::from_iter(unsought).join(", ");
            self.model.warnings.push(format!("the tensors hold quantised weights that no rule lists: {names}"));
        }
        if !self.architecture.is_checked {
            let name = &self.architecture.name;
            self.model.notes.push(format!("the rules have not been checked against an engine's model of {name:?}"));
        }
        self.model
    }
}
