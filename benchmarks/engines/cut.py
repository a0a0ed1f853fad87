"""Makes a model folder with no weights from a config, with fewer layers and one tensor-parallel rank's widths."""

import argparse
import json
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

PER_LAYER = ("layer_types", "mlp_layer_types", "indexer_types")
SHARDED = ("num_attention_heads", "num_key_value_heads", "intermediate_size", "moe_intermediate_size", "vocab_size")


def cut(source: Path, folder: Path, layers: int | None = None, tp: int = 1) -> Path:
    """Writes the config, and a tokeniser in which token 7 is the word `w7`."""
    config = json.loads(source.read_text())
    # Of a model that also sees, the language model is kept.
    config = config.get("text_config", config)
    config.pop("auto_map", None)
    config["num_hidden_layers"] = layers = layers or config["num_hidden_layers"]
    config |= {key: config[key][:layers] for key in PER_LAYER if key in config}
    config |= {key: max(1, config[key] // tp) for key in SHARDED if key in config}
    config |= {key: 0 for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in config}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))

    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(config["vocab_size"])}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w0"}')
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a published config.json")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="how many to keep; the default is all")
    parser.add_argument("--tp", type=int, default=1, help="divides the widths by this")
    flags = parser.parse_args()
    cut(flags.config, flags.folder, flags.layers, flags.tp)
