import re

import pytest
import torch

import tilehone
from aiter_calls import call, shuffled
from plain_torch import FP8, Experts, same_bits
from tilehone import ActivationType, QuantType

pytestmark = pytest.mark.filterwarnings("ignore:fused_moe")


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
        "activation": ActivationType.No,
        "quant_type": QuantType.No,
        "w2_scale": None,
        "quant_type_a": QuantType.per_Token,
        "quant_dtype_a": torch.bfloat16,
        "quant_dtype_a2": torch.float4_e2m1fn_x2,
        "clamp_shared": False,
        "herd_topk": 1,
        "herd_routed_scaling_factor": 2.5,
        "deterministic": True,
        "w1_global_scale": some,
        "w2_global_scale": some,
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


@pytest.mark.parametrize("block_size_M", [None, 0, -1])
def test_arguments_that_leave_the_choice_to_the_library_change_nothing(device, block_size_M):
    layer = Experts(device)
    inputs = layer.inputs(3)
    later = {"quant_type_a": QuantType.per_128x128, "quant_dtype_a": FP8, "quant_dtype_a2": FP8, "clamp_shared": True}
    later |= {"herd_topk": 0, "herd_routed_scaling_factor": 1.0, "deterministic": False, "w1_global_scale": None}
    assert same_bits(call(layer, inputs, block_size_M=block_size_M, **later), call(layer, inputs))


@pytest.mark.parametrize(
    ("weights", "dtype", "activations"),
    [
        ("mxfp4", FP8, "mxfp8"),
        ("mxfp4", torch.float4_e2m1fn_x2, "mxfp4"),
        ("mxfp4", torch.bfloat16, "bf16"),
        ("mxfp8", FP8, "mxfp8"),
        ("mxfp8", torch.bfloat16, "bf16"),
    ],
)
def test_quant_dtype_a_chooses_the_activations(device, weights, dtype, activations):
    layer = Experts(device, weights)
    inputs = layer.inputs(5)
    want = tilehone.moe(inputs[0], layer.packed, *inputs[1:], activations, "swiglu")
    options = {"activation": ActivationType.Swiglu, "quant_type_a": QuantType.per_1x32, "quant_dtype_a": dtype}
    assert same_bits(call(layer, inputs, **options), want)
    assert same_bits(call(layer, inputs, **options, quant_dtype_a2=dtype), want)


def test_activation_formats_that_disagree_are_refused(device):
    layer = Experts(device, "mxfp4")
    inputs = layer.inputs(3)
    assert same_bits(call(layer, inputs, quant_dtype_a2=torch.float4_e2m1fn_x2), call(layer, inputs))
    for name, options in [
        ("quant_dtype_a2", {"quant_dtype_a2": FP8}),
        ("quant_dtype_a2", {"quant_dtype_a": FP8, "quant_dtype_a2": torch.bfloat16}),
        ("quant_dtype_a", {"quant_dtype_a": FP8, "activations": "bf16"}),
        ("quant_dtype_a", {"quant_dtype_a": torch.float16}),
    ]:
        with pytest.raises(ValueError, match=f"`{name}`"):
            call(layer, inputs, **options)


def test_output_is_written_and_returned(device):
    layer = Experts(device)
    x, *_ = inputs = layer.inputs(3)
    want = call(layer, inputs)
    for wrong in (x.float(), x[:2], x[None], x.to("meta")):
        with pytest.raises(ValueError, match="`output`"):
            call(layer, inputs, output=wrong)
    for output in (torch.empty_like(x), x.new_empty(256, 3).t(), x):
        assert call(layer, inputs, output=output) is output
        assert same_bits(output, want)


def test_the_later_arguments_compile_to_one_graph(device):
    layer = Experts(device, "mxfp4")
    inputs, output = layer.inputs(3), torch.empty(3, 256, dtype=torch.bfloat16, device=device)
    torch.compiler.reset()
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    assert compiled(layer, inputs, output=output, quant_dtype_a=FP8, quant_dtype_a2=FP8) is output
    assert same_bits(output, call(layer, inputs, activations="mxfp8"))
