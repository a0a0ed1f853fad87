"""`fused_moe` runs on a packed copy of its weights, and must follow them however they are written."""

import gc
import random
import weakref

import pytest
import torch
from torch import nn

import tilehone
from aiter_calls import call, shuffled
from plain_torch import Experts, same_bits
from tilehone import _moe
from tilehone._memo import sample_bytes

pytestmark = pytest.mark.filterwarnings("ignore:fused_moe")


def in_inference_mode(tensor, values):
    with torch.inference_mode():
        tensor.copy_(values)


WRITES = {
    "in place": lambda tensor, values: tensor.copy_(values),
    "through data": lambda tensor, values: tensor.data.copy_(values),
    "through the storage": lambda tensor, values: tensor.untyped_storage().copy_(values.untyped_storage()),
    "through DLPack": lambda tensor, values: torch.from_dlpack(tensor.view(torch.uint8)).copy_(
        values.view(torch.uint8)
    ),
    "by new data": lambda tensor, values: setattr(tensor, "data", values.clone()),
    "in inference mode": in_inference_mode,
}


@pytest.fixture
def packings(monkeypatch):
    """A weak reference to each copy that is packed."""
    made, pack_into = [], _moe.pack_into

    def watched(*arguments):
        packed = pack_into(*arguments)
        made.append(weakref.ref(packed.data))
        return packed

    monkeypatch.setattr(_moe, "pack_into", watched)
    return made


def fresh(layer, inputs, tensors, **options):
    """The result on copies of the tensors, which `fused_moe` has never seen."""
    return call(layer, inputs, [tensor.clone() for tensor in tensors], **options)


def test_weights_are_packed_once_and_the_copy_goes_with_them(device, packings):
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
    assert packings[0]() is None


def test_weights_that_were_written_are_repacked_in_place(device, packings):
    layer = Experts(device)
    inputs = layer.inputs(3)
    before = call(layer, inputs)
    layer.w2_scale.data *= 2
    assert same_bits(call(layer, inputs), before * 2)
    assert packings[-1]() is packings[-2]() is not None


@pytest.mark.parametrize("weights", ["fp8", "mxfp4", "mxfp8"])
@pytest.mark.parametrize("how", WRITES)
def test_a_write_to_any_one_tensor_gives_the_new_result(device, weights, how):
    with torch.inference_mode(how == "in inference mode"):
        layer, new = (Experts(device, weights, biased=True) for _ in range(2))
    inputs, biases = layer.inputs(8), {"bias1": layer.bias1, "bias2": layer.bias2}
    results = [call(layer, inputs, **biases)]
    for name in ("w1", "w2", "w1_scale", "w2_scale", "bias1", "bias2"):
        WRITES[how](getattr(layer, name), getattr(new, name))
        results.append(call(layer, inputs, **biases))
        assert not same_bits(results[-1], results[-2]), name
        assert same_bits(results[-1], fresh(layer, inputs, layer.tensors, **biases)), name


@pytest.mark.parametrize("compiled", [False, True])
def test_reloading_shuffled_parameters_gives_the_new_result(device, compiled):
    layer, new = Experts(device, "mxfp4"), Experts(device, "mxfp4")
    inputs, parameters = layer.inputs(8), [nn.Parameter(tensor, requires_grad=False) for tensor in shuffled(layer)]
    torch.compiler.reset()
    run = torch.compile(call, backend="aot_eager", fullgraph=True) if compiled else call
    assert same_bits(run(layer, inputs, parameters), call(layer, inputs))
    for parameter, values in zip(parameters, shuffled(new), strict=True):
        parameter.data.copy_(values)
    assert same_bits(run(layer, inputs, parameters), call(new, inputs))


def test_strided_weights_inside_a_larger_buffer_are_followed(device):
    layer, new = Experts(device), Experts(device)
    buffer = torch.zeros(2, 4, 256, 512, dtype=torch.uint8, device=device)
    inputs, tensors = layer.inputs(8), [buffer[1, :, :, 256:].view(layer.w1.dtype), *layer.tensors[1:]]
    for w1 in (layer.w1, new.w1):
        buffer.data[1, :, :, 256:] = w1.view(torch.uint8)
        assert same_bits(call(layer, inputs, tensors), call(layer, inputs, [w1, *tensors[1:]]))


def test_any_run_of_a_thousandth_of_a_tensor_shows_in_its_sample(device):
    """So a change to one expert of up to a thousand is always seen, in whichever byte of its elements it lies."""
    generator = random.Random(0)
    for _ in range(200):
        count = generator.choice([1, 7, 4096, 8192, 2**20, generator.randrange(1, 2**20)])
        tensor = torch.zeros(count + 3, dtype=torch.int32, device=device)[3:]
        before, length = sample_bytes([tensor]), -(-count // 1000)
        start = generator.randrange(count - length + 1)
        tensor[start : start + length] = 1 << 8 * generator.randrange(4)
        assert not torch.equal(sample_bytes([tensor]), before), (count, start)


@pytest.mark.parametrize("counted", [True, False])
def test_a_write_of_one_byte_is_seen_if_torch_counts_it_and_otherwise_after_repack(device, counted):
    layer = Experts(device, count=2)
    inputs = layer.inputs(3)
    before = call(layer, inputs)
    # The sixth byte of a tensor of this size is never in its sample.
    (layer.w2 if counted else layer.w2.data).view(torch.uint8)[0, 0, 5] ^= 0x80
    if not counted:
        assert tilehone.repack(layer.w2) == 1
    after = call(layer, inputs)
    assert not same_bits(after, before)
    assert same_bits(after, fresh(layer, inputs, layer.tensors))


def test_repack_packs_the_layers_that_it_is_given_or_else_all(device, packings):
    gc.collect()
    layers, others = [Experts(device, weights, biased=True) for weights in ("fp8", "mxfp4")], tilehone.repack()
    inputs = layers[0].inputs(3)
    wanted = [call(layer, inputs, bias2=layer.bias2) for layer in layers]
    packings.clear()
    assert tilehone.repack(inputs[0]) == 0
    assert tilehone.repack(layers[1].bias2[1:]) == 1
    assert tilehone.repack() == others + 2
    assert all(
        same_bits(call(layer, inputs, bias2=layer.bias2), want) for layer, want in zip(layers, wanted, strict=True)
    )
    assert len(packings) == others + 3
    with pytest.raises(TypeError, match="must be a torch tensor"):
        tilehone.repack(nn.Linear(1, 1))


def test_a_copy_whose_packing_failed_is_never_used(device, monkeypatch):
    layer = Experts(device)
    inputs = layer.inputs(3)
    want = call(layer, inputs)

    def interrupted(old, *_):
        old.data.zero_()
        raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(_moe, "pack_into", interrupted)
        tilehone.repack(layer.w1)
    assert same_bits(call(layer, inputs), want)
