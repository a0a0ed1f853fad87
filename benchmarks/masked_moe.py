"""The masked layout of a low-latency all-to-all: tilehone against DeepGEMM's masked chain, on GLM-5.2's experts at EP8.

Timed, from FP8 tokens with their scales: gate/up GEMM, SiLU and requantise, down GEMM.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch
import triton
import triton.language as tl
from torch import Tensor

import harness
import tilehone
import timing
from moe_models import Model, Weight, reference, weights_of

MODEL = Model(6144, 2048, 32, 1, "fp8", shared_expert=False)
# Eight ranks may each send 128 tokens.
CAPACITY = 1024
ROWS = [1, 2, 4, 8, 16, 32, 64]
ERROR_LIMIT = 0.06


@triton.jit
def activate(gate_up, counts, q, scales, CAPACITY: tl.constexpr, WIDTH: tl.constexpr):
    """SiLU and 1x128 FP8 of the rows in use. The scales are [expert][block][row]."""
    expert = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * 4 + tl.arange(0, 4)
    columns = groups[:, None] * 128 + tl.arange(0, 128)[None, :]
    for row in range(tl.program_id(2), tl.load(counts + expert), tl.num_programs(2)):
        at = gate_up + (expert * CAPACITY + row) * 2 * WIDTH + columns
        gate = tl.load(at).to(tl.float32)
        x = gate * tl.sigmoid(gate) * tl.load(at + WIDTH).to(tl.float32)
        scale = tl.maximum(tl.max(tl.abs(x), 1), 1e-10) / 448
        tl.store(q + (expert * CAPACITY + row) * WIDTH + columns, (x * (1 / scale)[:, None]).to(tl.float8e4nv))
        tl.store(scales + (expert * (WIDTH // 128) + groups) * CAPACITY + row, scale)


def deepgemm(x: Weight, w1: Weight, w2: Weight, counts: Tensor, rows: int) -> Tensor:
    import deep_gemm

    deep_gemm.set_pdl(True)

    def multiply(tokens: Weight, weight: Weight) -> Tensor:
        out = torch.empty(MODEL.experts, CAPACITY, weight[0].shape[1], dtype=torch.bfloat16, device="cuda")
        deep_gemm.m_grouped_fp8_gemm_nt_masked(tokens, weight, out, counts, rows)
        return out

    q = x[0].new_empty(MODEL.experts, CAPACITY, MODEL.inter)
    scales = x[1].new_empty(MODEL.experts, MODEL.inter // 128, CAPACITY)
    activate[MODEL.experts, MODEL.inter // 512, 32](
        multiply(x, w1), counts, q, scales, CAPACITY, MODEL.inter, num_warps=2
    )
    return multiply((q, scales.mT), w2)


def main(out: Path) -> None:
    (w1, w2), (bandwidth, _) = weights_of(MODEL), timing.ceilings()
    packed = tilehone.pack_experts(w1[0], w2[0], w1[1], w2[1])
    codes = timing.random_fp8(MODEL.experts, CAPACITY, MODEL.hidden)
    scales = ((torch.rand(MODEL.experts, MODEL.hidden // 128, CAPACITY, device="cuda") + 0.5) / 150).mT
    token = codes[-1, 0].float() * scales[-1, 0].repeat_interleave(128)
    want = reference(MODEL, w1, w2, token, torch.tensor([MODEL.experts - 1]), torch.ones(1))
    floor = sum(tensor.nbytes for tensor in (*w1, *w2)) / bandwidth
    table, ratios = harness.Table(out, ["card", "rows", "floor_us", "tilehone_us", "deepgemm_us"]), []
    for rows in ROWS:
        counts = torch.full((MODEL.experts,), rows, dtype=torch.int32, device="cuda")
        calls = {
            "tilehone": partial(tilehone.masked_moe, codes, packed, counts, scales, expected_rows=rows),
            "deepgemm": partial(deepgemm, (codes, scales), w1, w2, counts, rows),
        }
        with harness.surviving(f"{rows} rows"):
            for name, call in calls.items():
                if not (error := timing.relative_error(call()[-1, 0], want)) <= ERROR_LIMIT:
                    harness.fail(f"{name} at {rows} rows: the error is {error:.4f}")
            times = timing.race({name: [call] * 4 for name, call in calls.items()})
            table.add([torch.cuda.get_device_name(), rows, *(f"{us:.1f}" for us in (floor, *times.values()))])
            ratios.append(times["deepgemm"] / times["tilehone"])
    if ratios:
        print(f"{geometric_mean(ratios):.2f}x DeepGEMM over {len(ratios)} rows; worst {min(ratios):.2f}x")


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("out", type=Path, help="the CSV file to write")
    main(flags.parse_args().out)
    harness.finish()
