"""What programs and files from release 0.1 rely on. The release itself wrote the files in `released/`."""

import inspect
import lzma
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch

import tilehone
from plain_torch import assert_rows_close, same_bits

RELEASED = Path(__file__).parent / "released"
SIGNATURES = [line.removesuffix(")").split("(", 1) for line in (RELEASED / "signatures.txt").read_text().splitlines()]


@pytest.mark.parametrize(("name", "parameters"), SIGNATURES, ids=[name for name, _ in SIGNATURES])
def test_every_released_call_still_binds_the_same_way(name, parameters):
    old = inspect.signature(eval(f"lambda {parameters}: None", {"torch": torch, **vars(tilehone)})).parameters
    new = inspect.signature(resolve_name(f"tilehone.{name}")).parameters
    for position, was in enumerate(old.values()):
        now = new[was.name]
        assert now.kind == was.kind
        assert was.kind != was.POSITIONAL_OR_KEYWORD or list(new).index(was.name) == position
        assert was.default in (was.empty, now.default)
    assert all(now.default is not now.empty for now in new.values() if now.name not in old)


def test_the_released_enums_keep_their_numbers():
    assert [tilehone.ActivationType[name] for name in ("No", "Silu", "Gelu", "Swiglu", "Situv2")] == [-1, 0, 1, 2, 3]
    groups = ("Tensor", "Token", "1x32", "1x128", "128x128", "256x128", "1024x128")
    assert [tilehone.QuantType.No, *(tilehone.QuantType[f"per_{group}"] for group in groups)] == list(range(8))
    assert issubclass(tilehone.UntunedError, RuntimeError)


@pytest.fixture(scope="module")
def pickled():
    with lzma.open(RELEASED / "packed.pt.xz") as file:
        return torch.load(file, weights_only=False)


@pytest.mark.parametrize("weights", ["fp8", "mxfp4", "mxfp8"])
def test_pickled_experts_run_and_are_what_packing_makes(pickled, weights):
    packed, checkpoint, (x, *routing), out = pickled[weights].values()
    assert (packed.experts, packed.model_dim, packed.inter_dim, packed.weights) == (2, 64, 32, weights)
    assert_rows_close(tilehone.moe(x, packed, *routing), out, 0.01)
    again = tilehone.pack_experts(*checkpoint)
    assert again.layout == packed.layout and same_bits(again.data, packed.data)


def test_a_pickled_linear_layer_runs_and_is_what_packing_makes(pickled):
    packed, checkpoint, (x,), out = pickled["linear"].values()
    assert_rows_close(tilehone.linear(x, packed), out, 0.003)
    again = tilehone.pack_linear(*checkpoint)
    assert same_bits(again.weight, packed.weight) and same_bits(again.scale, packed.scale)
