"""Calls `fused_moe` on the random layers of `plain_torch`."""

import tilehone
from tilehone import QuantType


def call(layer, inputs, tensors=None, **options):
    (x, gains, ids), (w1, w2, w1_scale, w2_scale) = inputs, tensors or layer.tensors
    quant_type = QuantType.per_1x128 if layer.weights == "fp8" else QuantType.per_1x32
    options = {"quant_type": quant_type, "w1_scale": w1_scale, "w2_scale": w2_scale, **options}
    return tilehone.fused_moe(x, w1, w2, gains, ids, **options)


def shuffled(layer, interleave=False):
    return (
        tilehone.shuffle_weight(layer.w1, is_guinterleave=interleave, gate_up=interleave),
        tilehone.shuffle_weight(layer.w2),
        tilehone.shuffle_scale(layer.w1_scale, gate_up=interleave),
        tilehone.shuffle_scale(layer.w2_scale),
    )
