//! Finds and reads the files that describe a checkpoint: its config, a quantisation tool's file, and its headers.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tilehone_core::{Error, Result};
use tilehone_models::{Config, Deployment, Model};
use tilehone_tables::escape::shown;
use tilehone_tables::text;

use super::hub;
use crate::output;

const CONFIG: &str = "config.json";
/// The files in which ModelOpt, GPTQ and AWQ have kept their settings.
const QUANTIZATION_FILES: [&str; 3] = ["hf_quant_config.json", "quantize_config.json", "quant_config.json"];
/// The safetensors format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub struct Checkpoint {
    /// What to call the config in messages.
    path: PathBuf,
    config: Config,
}

fn located(path: &Path) -> impl Fn(Error) -> Error {
    move |error| Error::Input(format!("{}: {error}", shown(path)))
}

impl Checkpoint {
    /// Reads a config, a folder that holds one, or a Hugging Face name.
    pub fn open(model: &Path) -> Result<Self> {
        let is_local = model.exists() || model.parent().is_some_and(Path::is_dir);
        match model.to_str().and_then(hub::Name::parse).filter(|_| !is_local) {
            Some(name) => Self::from_hub(model, &name),
            None if model.is_dir() => Self::from_file(&model.join(CONFIG)).map(|(checkpoint, _)| checkpoint),
            None => Self::from_file(model).map(|(checkpoint, _)| checkpoint),
        }
    }

    pub fn layers(&self, deployment: &Deployment) -> Result<Model> {
        self.config.layers(deployment).map_err(located(&self.path))
    }

    /// Also says whether the folder holds any weights.
    fn from_file(path: &Path) -> Result<(Self, bool)> {
        let mut config = Config::parse(&text::read(path)?).map_err(located(path))?;
        // A config under another name may be one of several in its folder, so the files beside it are not its own.
        if !path.ends_with(CONFIG) {
            return Ok((Self { path: path.to_owned(), config }, false));
        }
        let name = QUANTIZATION_FILES.into_iter().find(|name| path.with_file_name(name).is_file());
        if let Some(name) = name.filter(|_| config.needs_quantization_file()) {
            let file = path.with_file_name(name);
            config.set_quantization_file(name, &text::read(&file)?).map_err(located(&file))?;
        }
        let files = weight_files(path);
        let mut faults = files.iter().filter_map(|file| {
            header(file).and_then(|header| config.add_tensors(&header)).map_err(located(file)).err()
        });
        if let Some(first) = faults.next() {
            let (unread, all) = (1 + faults.count(), files.len());
            output::note(format_args!("warning: {first}; the config stands in for {unread} of {all} files of weights"));
        }
        Ok((Self { path: path.to_owned(), config }, !files.is_empty()))
    }

    fn from_hub(model: &Path, name: &hub::Name<'_>) -> Result<Self> {
        let absent = |why: String| Error::Input(format!("{}: no such file or folder, and {why}", shown(model)));
        let (mut checkpoint, has_weights) = match (name.snapshot(), hub::offline()) {
            (Some(folder), _) => Self::from_file(&folder.join(CONFIG))?,
            (None, Some(switch)) => {
                return Err(absent(format!("the Hugging Face cache lacks it while {switch} is set")));
            }
            (None, None) => {
                let bytes = name.download(CONFIG).map_err(|error| absent(error.to_string()))?;
                let bytes =
                    bytes.ok_or_else(|| absent(format!("the Hub has no {CONFIG} for that name and revision")))?;
                let config = Config::parse(&text::decode(model, bytes)?).map_err(located(model))?;
                (Self { path: model.to_owned(), config }, false)
            }
        };
        // A ModelOpt checkpoint's config looks like a 16-bit one, and the cache may hold nothing but that config.
        let file = QUANTIZATION_FILES[0];
        let is_settled = has_weights || name.is_known_to_lack(file) || hub::offline().is_some();
        if checkpoint.config.needs_quantization_file() && !is_settled {
            match name.download(file) {
                Ok(Some(bytes)) => {
                    let place = model.join(file);
                    checkpoint
                        .config
                        .set_quantization_file(file, &text::decode(&place, bytes)?)
                        .map_err(located(&place))?;
                }
                Ok(None) => {}
                Err(error) => output::note(format_args!("warning: taking the model to have no {file}, since {error}")),
            }
        }
        Ok(checkpoint)
    }
}

/// The safetensors files beside a config. If an index names some of them, engines load only those.
fn weight_files(config: &Path) -> BTreeSet<PathBuf> {
    let entries = fs::read_dir(config.with_file_name(".")).into_iter().flatten().flatten();
    let mut files: BTreeSet<PathBuf> = entries.map(|entry| config.with_file_name(entry.file_name())).collect();
    files.retain(|file| file.extension().is_some_and(|extension| extension == "safetensors") && file.is_file());
    let index = (!files.is_empty()).then(|| text::read(&config.with_file_name("model.safetensors.index.json")).ok());
    if let Some(index) = index.flatten().and_then(|text| serde_json::from_str::<Value>(&text).ok())
        && let Some(places) = index["weight_map"].as_object()
    {
        let named: BTreeSet<&str> = places.values().filter_map(Value::as_str).collect();
        files.retain(|file| named.iter().any(|name| file.ends_with(name)));
    }
    files
}

/// The JSON header of a safetensors file, which follows its own length.
fn header(path: &Path) -> Result<Vec<u8>> {
    let unreadable = |error: std::io::Error| Error::Input(format!("its header cannot be read: {error}"));
    let mut file = File::open(path).map_err(unreadable)?;
    let mut length = [0; 8];
    file.read_exact(&mut length).map_err(unreadable)?;
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES {
        return Err(Error::Input("it is not a safetensors file, and may be a pointer that Git LFS left".into()));
    }
    let mut header = Vec::new();
    file.take(length).read_to_end(&mut header).map_err(unreadable)?;
    Ok(header)
}
