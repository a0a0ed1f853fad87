import gc
import re
import weakref

import pytest
import torch

import tilehone
from plain_torch import Experts, same_bits
from tilehone import ActivationType, QuantType, _fused_moe

pytestmark = pytest.mark.filterwarnings("ignore:fused_moe keeps")


def call(layer, inputs, tensors=None, **options):
    (x, gains, ids), (w1, w2, w1_scale, w2_scale) = inputs, tensors or layer.tensors
    quant_type = QuantType.per_1x128 if layer.weights == "fp8" else QuantType.per_1x32
    options = {"quant_type": quant_type, "w1_scale": w1_scale, "w2_scale": w2_scale, **options}
    return tilehone.fused_moe(x, w1, w2, gains, ids, **options)


def shuffled(layer, interleave):
    return (
        tilehone.shuffle_weight(layer.w1, is_guinterleave=interleave, gate_up=interleave),
        tilehone.shuffle_weight(layer.w2),
        tilehone.shuffle_scale(layer.w1_scale, gate_up=interleave),
        tilehone.shuffle_scale(layer.w2_scale),
    )


@pytest.mark.parametrize("weights", ["fp8", "mxfp4", "mxfp8"])
def test_every_order_of_the_weights_gives_the_same_bits(device, weights):
    layer = Experts(device, weights, count=3, hidden=384, inter=192)
    inputs, activations = layer.inputs(5), "fp8" if weights == "fp8" else "mxfp8"
    want = tilehone.moe(inputs[0], layer.packed, *inputs[1:])
    assert same_bits(call(layer, inputs, activations=activations), want)
    assert same_bits(call(layer, inputs, shuffled(layer, False), activations=activations), want)
    assert same_bits(call(layer, inputs, shuffled(layer, True), activations=activations, gate_mode="interleave"), want)


@pytest.mark.parametrize(
    ("tokens", "activation", "gate_mode", "activations"),
    [
        (5, "silu", "separated", "mxfp4"),
        (255, "swiglu", "separated", "bf16"),
        (256, "swiglu", "separated", "mxfp4"),
        (5, "silu", "interleave", "bf16"),
        (256, "silu", "interleave", "mxfp8"),
    ],
)
def test_mxfp4_activations_follow_aiters_rule(device, tokens, activation, gate_mode, activations):
    layer = Experts(device, "mxfp4")
    inputs, tensors = layer.inputs(tokens), shuffled(layer, gate_mode == "interleave")
    got = call(layer, inputs, tensors, activation=ActivationType[activation.title()], gate_mode=gate_mode)
    assert same_bits(got, tilehone.moe(inputs[0], layer.packed, *inputs[1:], activations, activation))


@pytest.fixture
def packings(monkeypatch):
    """A weak reference to each copy that fused_moe packs."""
    made, pack_into = [], _fused_moe._moe.pack_into

    def watched(*arguments):
        packed = pack_into(*arguments)
        made.append(weakref.ref(packed.data))
        return packed

    monkeypatch.setattr(_fused_moe._moe, "pack_into", watched)
    return made


def test_weights_are_repacked_once_and_the_copy_goes_with_them(device, packings):
    layer = Experts(device)
    inputs = layer.inputs(3)
    packings.clear()
    with pytest.warns(UserWarning, match=rf"repacked copy .* {layer.packed.nbytes / 1e6:.1f} MB"):
        call(layer, inputs)
    gc.collect()
    call(layer, layer.inputs(4), [t.view(t.shape) for t in layer.tensors])
    assert len(packings) == 1
    assert packings[0]() is not None
    del layer
    gc.collect()
    assert packings[0]() is None


def test_weights_that_were_written_are_repacked_in_place(device, packings):
    layer = Experts(device)
    inputs = layer.inputs(3)
    before = call(layer, inputs)
    layer.w2_scale *= 2
    assert same_bits(call(layer, inputs), before * 2)
    assert packings[-1]() is packings[-2]()


def test_weights_made_in_inference_mode_work(device):
    with torch.inference_mode():
        layer = Experts(device)
        inputs = layer.inputs(3)
        layer.check(call(layer, inputs), *inputs)


def test_what_cannot_be_honoured_is_refused_by_name(device):
    layer, mx = Experts(device), Experts(device, "mxfp4")
    inputs = layer.inputs(3)
    some = inputs[1]
    refused = {
        "a1_scale": some,
        "a2_scale": some,
        "block_size_M": 32,
        "num_local_tokens": some,
        "moe_sorting_dispatch_policy": 1,
        "dtype": torch.float16,
        "splitk": 2,
        "beta": 1.0,
        "linear_beta": 1.0,
        "gate_mode": "interleave",
        "shared_w1": some,
        "stage2_scatter": object(),
        "activation": ActivationType.Situv2,
        "quant_type": QuantType.No,
        "w2_scale": None,
    }
    for name, value in refused.items():
        with pytest.raises(ValueError, match=f"`{name}`"):
            call(layer, inputs, **{name: value})
    with pytest.raises(ValueError, match="FNUZ"):
        call(layer, inputs, (layer.w1.view(torch.float8_e4m3fnuz), *layer.tensors[1:]))
    with pytest.raises(ValueError, match="INT4"):
        call(mx, inputs, w1_scale=mx.w1_scale.bfloat16())
    with pytest.raises(ValueError, match=re.escape("w1 is not marked is_shuffled")):
        call(mx, inputs, [t.clone() for t in shuffled(mx, False)])
