"""The published configs in the outside data, smaller copies of them, and what `tilehone shapes` makes of one."""

import contextlib
import copy
import json
import subprocess
import sys
import tempfile
from pathlib import Path

LAYERS = 4
EXPERT_COUNTS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")


def names(shared):
    paths = (path for kind in ("models", "configs") for path in shared.glob(f"{kind}/*/config.json"))
    return {f"{path.parts[-3]}/{path.parts[-2]}" for path in paths}


def read(shared, name):
    return json.loads((shared / name / "config.json").read_text())


def has_experts(config):
    return any(config.get("text_config", config).get(key) for key in EXPERT_COUNTS)


def small(config):
    """A copy of the config with its first layers alone, and few experts."""
    config = copy.deepcopy(config)
    text = config.get("text_config", config)
    whole = text["num_hidden_layers"]
    for key, value in text.items():
        if isinstance(value, list | str) and len(value) >= whole > 12 and key not in ("model_type", "_name_or_path"):
            text[key] = value[:LAYERS]
    text["num_hidden_layers"] = LAYERS
    text.update({key: min(text[key], 16) for key in EXPERT_COUNTS if text.get(key)})
    if "engram_layer_ids" in text:
        # These are lookup tables of hundreds of GB.
        text["engram_layer_ids"] = []
    if text.get("model_type") == "nemotron_h":
        # Its own file does not name the tool that made it, so an engine would not see that it is quantised.
        config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "FP8"}
    return config


@contextlib.contextmanager
def folder_of(config, beside=None):
    """A model folder that holds `config`, and any `hf_quant_config.json` from the folder `beside`."""
    with tempfile.TemporaryDirectory() as name:
        Path(name, "config.json").write_text(json.dumps({k: v for k, v in config.items() if k != "auto_map"}))
        if beside and (extra := Path(beside, "hf_quant_config.json")).exists():
            Path(name, extra.name).write_text(extra.read_text())
        yield Path(name)


def shapes(model, *flags):
    """The rows of `tilehone shapes`, but for the draft layer, which is a model of its own in an engine."""
    command = [sys.executable, "-m", "tilehone", "shapes", model, "--all-layers", "--format", "json", *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [row for row in json.loads(done.stdout) if not row["layer"].startswith("mtp.")]
