"""A weight that lost its `is_shuffled` mark gives the right result, or a refusal or warning that names the layout."""

import pytest
import torch
from torch import nn

import tilehone
from aiter_calls import call, shuffled
from plain_torch import Experts, Linear, same_bits, tokens

pytestmark = pytest.mark.filterwarnings("error:fused_moe reads", "ignore:fused_moe keeps")


def parameter(tensor):
    return nn.Parameter(tensor, requires_grad=False)


def marked(tensor, mark):
    tensor.is_shuffled = mark
    return tensor


def expected(layer, inputs):
    return tilehone.moe(inputs[0], layer.packed, *inputs[1:], layer.weights)


ALIASES = {
    "parameter": parameter,
    "data": lambda tensor: tensor.data,
    "view": lambda tensor: tensor.view(torch.uint8).view(tensor.dtype)[:],
    "state_dict": lambda tensor: nn.ParameterDict({"w": parameter(tensor)}).state_dict()["w"],
}


@pytest.mark.parametrize("weights", ["fp8", "mxfp4", "mxfp8"])
@pytest.mark.parametrize("alias", ALIASES)
def test_an_alias_of_either_shuffled_weight_gives_the_right_result(device, weights, alias):
    layer = Experts(device, weights)
    inputs = layer.inputs(3)
    for lost in ({0}, {1}, {0, 1, 2, 3}):
        tensors = [ALIASES[alias](tensor) if at in lost else tensor for at, tensor in enumerate(shuffled(layer))]
        assert same_bits(call(layer, inputs, tensors), expected(layer, inputs))


def test_a_parameter_that_is_marked_again_keeps_its_tile_size(device):
    layer = Experts(device)
    inputs = layer.inputs(3)
    w1, w2 = (marked(parameter(tilehone.shuffle_weight(w, (32, 16))), True) for w in (layer.w1, layer.w2))
    assert same_bits(call(layer, inputs, (w1, w2, *layer.tensors[2:])), expected(layer, inputs))


@pytest.mark.parametrize(("at", "name"), [(0, "w1"), (1, "w2")])
def test_a_copy_of_either_weight_is_warned_of_until_it_is_marked(device, at, name):
    layer = Experts(device)
    inputs, tensors = layer.inputs(3), list(shuffled(layer))
    tensors[at] = tensors[at].clone()
    with pytest.warns(UserWarning, match=f"reads {name} in the unshuffled layout"):
        call(layer, inputs, tensors)
    marked(tensors[at], True)
    assert same_bits(call(layer, inputs, tensors), expected(layer, inputs))
    tensors[at] = marked(layer.tensors[at], False)
    assert same_bits(call(layer, inputs, tensors), expected(layer, inputs))


def test_a_shuffled_buffer_that_is_refilled_with_a_checkpoint_can_be_used_as_one(device):
    layer = Experts(device)
    inputs, tensors = layer.inputs(3), list(shuffled(layer))
    w1 = tensors[0] = parameter(tensors[0])
    w1.data.copy_(layer.w1)
    with pytest.warns(UserWarning, match="reads w1 in the shuffled layout that it had before it was written"):
        call(layer, inputs, tensors)
    assert same_bits(tilehone.shuffle_weight(w1), tilehone.shuffle_weight(layer.w1))
    marked(w1, False)
    assert same_bits(call(layer, inputs, tensors), expected(layer, inputs))


def test_scales_in_another_layout_than_their_weights_are_refused_or_warned_of(device):
    layer = Experts(device, "mxfp4")
    inputs, (w1, w2, w1_scale, w2_scale) = layer.inputs(3), shuffled(layer)
    stacked = w1_scale.view(layer.w1_scale.shape)
    assert same_bits(call(layer, inputs, (w1, w2, stacked, w2_scale)), expected(layer, inputs))
    with pytest.warns(UserWarning, match="reads w1_scale in the shuffled layout"):
        call(layer, inputs, (w1, w2, layer.w1_scale, w2_scale))
    with pytest.raises(ValueError, match="`w1_scale`: is in the shuffled layout"):
        call(layer, inputs, (layer.w1, w2, stacked, w2_scale))
    with pytest.raises(ValueError, match="`w1_scale`: is shuffled"):
        tilehone.pack_experts(layer.w1, layer.w2, stacked, layer.w2_scale, "mxfp4")


def test_a_gate_mode_unlike_the_shuffle_is_refused_or_warned_of(device):
    layer = Experts(device, "mxfp4")
    inputs, separated, interleaved = layer.inputs(3), shuffled(layer), shuffled(layer, True)
    with pytest.raises(ValueError, match="`w1`: was shuffled with gate_up=True"):
        call(layer, inputs, interleaved)
    with pytest.raises(ValueError, match="`w1_scale`: was shuffled with gate_up=True"):
        call(layer, inputs, (*separated[:2], *interleaved[2:]))
    with pytest.warns(UserWarning, match="reads w1(_scale)? in the interleaved layout"):
        call(layer, inputs, separated, gate_mode="interleave")


@pytest.mark.parametrize("alias", ALIASES)
def test_functions_that_read_another_layout_refuse_an_alias_of_a_shuffled_weight(device, alias):
    layer, experts = Linear(device), Experts(device)
    codes, x_scale = tilehone.quantize(tokens(device, 3, 384), "fp8_1x128")
    w, w2, wide = (
        ALIASES[alias](tilehone.shuffle_weight(*arguments))
        for arguments in ((layer.w,), (experts.w2,), (layer.w, (32, 16)))
    )
    torch.compiler.reset()
    for gemm in (tilehone.gemm_a8w8_blockscale, torch.compile(tilehone.gemm_a8w8_blockscale, backend="eager")):
        with pytest.raises(ValueError, match="`WQ`: is shuffled"):
            gemm(codes, w, x_scale, layer.w_scale)
    with pytest.raises(ValueError, match="`WQ`: was shuffled in tiles of 32 rows"):
        tilehone.gemm_a8w8_blockscale_bpreshuffle(codes, wide, x_scale, layer.w_scale)
    with pytest.raises(ValueError, match="`w`: is shuffled"):
        tilehone.pack_linear(w, layer.w_scale)
    with pytest.raises(ValueError, match="`w2`: is shuffled"):
        tilehone.pack_experts(experts.w1, w2, *experts.tensors[2:])
    with pytest.raises(ValueError, match="already shuffled"):
        tilehone.shuffle_weight(w)


def test_the_gemms_read_their_weights_in_place(device):
    layer, new = Linear(device), Linear(device)
    codes, x_scale = tilehone.quantize(tokens(device, 1, 384), "fp8_1x128")
    for gemm, arrange in [
        (tilehone.gemm_a8w8_blockscale, torch.clone),
        (tilehone.gemm_a8w8_blockscale_bpreshuffle, tilehone.shuffle_weight),
    ]:
        w = parameter(arrange(layer.w))
        gemm(codes, w, x_scale, new.w_scale)
        w.data.copy_(arrange(new.w))
        assert same_bits(gemm(codes, w, x_scale, new.w_scale), gemm(codes, arrange(new.w), x_scale, new.w_scale))
