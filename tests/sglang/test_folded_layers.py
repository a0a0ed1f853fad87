"""Linear layers in MXFP8 and in 32x32 blocks, whose scales we fold in the memory where SGLang keeps them."""

from importlib.metadata import version

import pytest
import torch
from blocks import calls

import checkpoints
import tool_layouts
from plain_torch import GEMM_LIMIT, assert_rows_close, dequantize, rounded_with_ue8m0, tokens

N, K = 192, 256
# Each format has its rows for one scale, and its settings in SGLang.
FORMATS = {"mxfp8": (1, {"use_mxfp8": True}), "fp8_32x32": (32, {"weight_block_size": [32, 32]})}


def stored(weights):
    """The codes, their scales in f32, and their values."""
    tensors, values = tool_layouts.fp8_with_e8m0(N, K, FORMATS[weights][0], "scale")
    return tensors["weight"], tensors["scale"].view(torch.float8_e8m0fnu).float(), values


def loaded_layer(weights, codes, scales, prepare=lambda _: None):
    """SGLang's layer, filled by its loaders and processed, and then offered to the plug-in."""
    from sglang.srt.layers.linear import ReplicatedLinear
    from sglang.srt.layers.quantization.fp8 import Fp8Config

    from tilehone.sglang import _linear

    config = Fp8Config(is_checkpoint_fp8_serialized=True, **FORMATS[weights][1])
    layer = ReplicatedLinear(K, N, bias=False, params_dtype=torch.bfloat16, quant_config=config, prefix="p")
    scales = scales.to(torch.float8_e8m0fnu).view(torch.uint8) if weights == "mxfp8" else scales
    layer.weight_loader(layer.weight, codes)
    layer.weight_loader(layer.weight_scale_inv, scales)
    prepare(layer)
    layer.quant_method.process_weights_after_loading(layer)
    layer.tilehone = _linear.take("p", layer)
    return layer


@pytest.mark.parametrize("weights", FORMATS)
@pytest.mark.parametrize("is_foldable", [True, False])
def test_the_result_is_the_stored_weights_and_they_keep_their_values(ranks, tmp_path, weights, is_foldable):
    checkpoints.qwen(tmp_path)
    (codes, scales, _), x = stored(weights), tokens("cpu", 9, K)
    scales[: 32 if weights == "mxfp8" else 1] *= 1 if is_foldable else 2.0**-20
    values = dequantize(codes, scales, weights)

    def work(_):
        layer = loaded_layer(weights, codes, scales)
        return layer(x)[0], calls(), layer.tilehone.weights, layer.weight.data, layer.weight_scale_inv.data

    [(out, count, taken_as, *kept)] = ranks(tmp_path, work)
    assert (count, taken_as) == (1, weights)
    rounded = rounded_with_ue8m0(x) if is_foldable else x.float()
    assert_rows_close(out, rounded @ values.T, GEMM_LIMIT)
    assert_rows_close(dequantize(*kept, weights), values, 0.001)


@pytest.mark.skipif(version("sglang") == "0.5.17", reason="this release copies scales only for a named back end")
def test_sglangs_copy_of_the_scales_fits_the_folded_codes(ranks, tmp_path):
    checkpoints.qwen(tmp_path)
    codes, scales, values = stored("mxfp8")

    def as_on_hopper(layer):
        method = layer.quant_method
        method.mxfp8_dense_backend = type(method.mxfp8_dense_backend).DEEP_GEMM

    def work(_):
        layer = loaded_layer("mxfp8", codes, scales, as_on_hopper)
        return layer.weight.data, layer.weight_scale_inv_deepgemm.data

    [(folded, copy)] = ranks(tmp_path, work)
    assert not torch.equal(folded.float(), codes.float())
    assert_rows_close(dequantize(folded, copy, "mxfp8"), values, 0.001)


def test_blocks_whose_scales_are_no_powers_of_two_are_left(ranks, tmp_path):
    checkpoints.qwen(tmp_path)
    codes, scales, _ = stored("fp8_32x32")
    [reason] = ranks(tmp_path, lambda _: loaded_layer("fp8_32x32", codes, 1.5 * scales).tilehone)
    assert "not all powers of two" in reason


def test_a_copy_that_borrows_a_layers_method_runs_on_sglangs_kernel(ranks, tmp_path):
    checkpoints.qwen(tmp_path)
    codes, scales, _ = stored("fp8_32x32")

    def work(_):
        layer, copy = loaded_layer("fp8_32x32", codes, scales), torch.nn.Module()
        layer.tilehone.stock = lambda given, *_: given is copy
        return layer.quant_method.apply(copy, tokens("cpu", 1, K)), calls()

    assert ranks(tmp_path, work) == [(True, 0)]
