"""Two layers of GLM-5.2's sizes at TP4, from its config to graph-captured decode, with no untuned call.

Without a GPU, the same steps run eagerly on the CPU at a fraction of the sizes.
"""

import json
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import rms_norm, silu

import tilehone

TP = 4
GLM = {
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "hidden_size": 6144,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "intermediate_size": 12288,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
SHRUNKEN = GLM | {
    "hidden_size": 512,
    "num_attention_heads": 8,
    "q_lora_rank": 256,
    "kv_lora_rank": 128,
    "intermediate_size": 1024,
    "moe_intermediate_size": 512,
    "n_routed_experts": 16,
}
BATCH, PROMPT, STEPS, VOCABULARY = 4, 32, 8, 1024
CALLS_PER_PASS = 11
# The reference leaves activations unquantised. Each e4m3 rounding adds about 0.027 of relative error, and up to 13 lie
# on a path, which would give 0.097 if none were diluted by the residual stream.
LIMIT = 0.1


class Weight:
    """Random e4m3 codes under scales that differ from block to block, and that keep outputs near unit size."""

    def __init__(self, device, *shape):
        *stack, n, k = shape
        self.codes = torch.empty(shape, dtype=torch.float8_e4m3fn, device=device)
        for part in self.codes.view(-1, n, k).split(16):
            part.copy_(torch.randn(part.shape, device=device).mul_(32))
        self.scales = (0.5 + torch.rand(*stack, -(-n // 128), k // 128, device=device)) / (32 * k**0.5)

    def dequantised(self, index=...):
        codes = self.codes[index]
        return codes.float() * self.scales[index].repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(codes)]


class OnTilehone:
    dtype = torch.bfloat16

    def __init__(self, model):
        self.packed = {weight: tilehone.pack_linear(weight.codes, weight.scales) for weight in model.linears}
        self.packed_experts = tilehone.pack_experts(model.w1.codes, model.w2.codes, model.w1.scales, model.w2.scales)

    def linear(self, x, weight):
        return tilehone.linear(x, self.packed[weight])

    def experts(self, x, shares, ids):
        return tilehone.moe(x, self.packed_experts, shares, ids.int(), activations="fp8")


class Dequantised:
    dtype = torch.float32

    def __init__(self, model):
        self.model = model

    def linear(self, x, weight):
        return x @ weight.dequantised().T

    def experts(self, x, shares, ids):
        out = torch.zeros_like(x)
        for expert in range(len(self.model.w1.codes)):
            gate, up = (x @ self.model.w1.dequantised(expert).T).chunk(2, -1)
            out += (shares * (ids == expert)).sum(-1, True) * ((silu(gate) * up) @ self.model.w2.dequantised(expert).T)
        return out


def norm(x):
    return rms_norm(x, x.shape[-1:])


class Model:
    """One rank of a dense layer and a MoE layer, with latent attention and the shared expert fused."""

    def __init__(self, config, device):
        self.config = c = SimpleNamespace(**config)
        self.heads, hidden = c.num_attention_heads // TP, c.hidden_size
        self.linears = []

        def linear(n, k):
            self.linears.append(Weight(device, n, k))
            return self.linears[-1]

        self.attention = [
            SimpleNamespace(
                qkv_a=linear(c.q_lora_rank + c.kv_lora_rank + c.qk_rope_head_dim, hidden),
                q_b=linear(self.heads * (c.qk_nope_head_dim + c.qk_rope_head_dim), c.q_lora_rank),
                kv_b=linear(self.heads * (c.qk_nope_head_dim + c.v_head_dim), c.kv_lora_rank),
                out=linear(hidden, self.heads * c.v_head_dim),
            )
            for _ in range(2)
        ]
        self.gate_up = linear(2 * c.intermediate_size // TP, hidden)
        self.down = linear(hidden, c.intermediate_size // TP)
        self.w1 = Weight(device, c.n_routed_experts + 1, 2 * c.moe_intermediate_size // TP, hidden)
        self.w2 = Weight(device, c.n_routed_experts + 1, hidden, c.moe_intermediate_size // TP)
        self.embedding = torch.randn(VOCABULARY, hidden, device=device).bfloat16()
        self.head = torch.randn(hidden, VOCABULARY, device=device) / hidden**0.5
        # Routing goes by token, so that no rounding can send the reference to other experts.
        scores, ids = torch.rand(VOCABULARY, c.n_routed_experts, device=device).topk(c.num_experts_per_tok)
        self.shares = torch.cat([2.5 * scores / scores.sum(-1, True), torch.ones_like(scores[:, :1])], -1)
        self.ids = torch.cat([ids, torch.full_like(ids[:, :1], c.n_routed_experts)], -1)

    def new_cache(self):
        widths = (self.config.qk_nope_head_dim + self.config.qk_rope_head_dim, self.config.v_head_dim)
        return [[self.head.new_zeros(BATCH, PROMPT + STEPS, self.heads, width) for width in widths] for _ in range(2)]

    def attend(self, ops, layer, x, positions, keys, values):
        c = self.config
        q, kv, rope = ops.linear(x, layer.qkv_a).split([c.q_lora_rank, c.kv_lora_rank, c.qk_rope_head_dim], -1)
        q = ops.linear(norm(q), layer.q_b).unflatten(-1, (self.heads, -1)).float()
        kv = ops.linear(norm(kv), layer.kv_b).unflatten(-1, (self.heads, -1)).float()
        k, v = kv.split([c.qk_nope_head_dim, c.v_head_dim], -1)
        keys.index_copy_(1, positions, torch.cat([k, rope.float()[:, :, None].expand(-1, -1, self.heads, -1)], -1))
        values.index_copy_(1, positions, v)
        future = torch.arange(keys.shape[1], device=x.device) > positions[:, None]
        scores = torch.einsum("bqhc,bkhc->bhqk", q, keys).masked_fill(future, -torch.inf) / q.shape[-1] ** 0.5
        mixed = torch.einsum("bhqk,bkhc->bqhc", scores.softmax(-1), values)
        return ops.linear(mixed.flatten(2).to(ops.dtype), layer.out)

    def logits(self, ops, tokens, positions, cache):
        x = self.embedding[tokens].to(ops.dtype)
        x = x + self.attend(ops, self.attention[0], norm(x), positions, *cache[0])
        gate, up = ops.linear(norm(x), self.gate_up).chunk(2, -1)
        x = x + ops.linear(silu(gate) * up, self.down)
        x = x + self.attend(ops, self.attention[1], norm(x), positions, *cache[1])
        x = x + ops.experts(norm(x), self.shares[tokens], self.ids[tokens])
        return norm(x).float() @ self.head


def tune_missing_shapes(config, device, folder):
    """Tunes, at the two token counts that the test uses, the shapes that the built-in tables lack."""

    def run(*arguments, statuses=(0,)):
        status = subprocess.run([sys.executable, "-m", "tilehone", *map(str, arguments)], check=False).returncode
        assert status in statuses, arguments
        return status

    (folder / "config.json").write_text(json.dumps(config))
    shapes, missing, tables = folder / "shapes", folder / "missing", folder / "tables"
    tables.mkdir()
    run("shapes", folder, "--tp", TP, "--fuse-shared", "--max-tokens", 1, "-o", shapes)
    for path in shapes.glob("*.csv"):
        header, *rows = path.read_text().splitlines()
        rows = [f"{tokens},{row.partition(',')[2]}" for row in rows for tokens in (BATCH, BATCH * PROMPT)]
        path.write_text("\n".join([header, *rows]))
    if run("coverage", "-i", shapes, "--device", device, "-o", missing, statuses=(0, 1)):
        run("tune", "-i", missing, "--device", device, "-o", tables)
    return tables


def captured(step):
    """Captures `step`, and returns a function that replays it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()

    def replay():
        graph.replay()
        return out.clone()

    return replay


@pytest.mark.parametrize(("device", "config"), [("cuda", GLM), ("cpu", SHRUNKEN)], ids=["cuda", "cpu-shrunken"])
def test_prefill_and_captured_decode_run_tuned_and_match_the_reference(device, config, tmp_path, settings):
    if (device == "cuda") != torch.cuda.is_available():
        pytest.skip("there is no GPU" if device == "cuda" else "the full sizes run on the GPU")
    start = time.monotonic()
    settings(TILEHONE_TABLES="", PYTHONPATH=os.pathsep.join(sys.path))
    settings(TILEHONE_TABLES=tune_missing_shapes(config, device, tmp_path), TILEHONE_STRICT=1)
    print(f"tuning took {time.monotonic() - start:.1f} s", flush=True)

    torch.manual_seed(0)
    model = Model(config, device)
    ops, cache = OnTilehone(model), model.new_cache()
    tokens = torch.randint(VOCABULARY, (BATCH, PROMPT + STEPS), device=device)
    positions = torch.arange(PROMPT + STEPS, device=device)
    found = [model.logits(ops, tokens[:, :PROMPT], positions[:PROMPT], cache)]

    token, position = tokens[:, PROMPT : PROMPT + 1].clone(), positions[PROMPT : PROMPT + 1].clone()

    def step():
        return model.logits(ops, token, position, cache)

    found.append(step())
    decode = captured(step) if device == "cuda" else step
    for index in range(PROMPT + 1, PROMPT + STEPS):
        token.copy_(tokens[:, index : index + 1])
        position.fill_(index)
        found.append(decode())

    stats = tilehone.stats()
    wanted = model.logits(Dequantised(model), tokens, positions, model.new_cache())
    errors = (torch.cat(found, 1) - wanted).norm(dim=-1) / wanted.norm(dim=-1)
    print(f"lookups: {stats}")
    print(f"worst row error: prefill {errors[:, :PROMPT].max():.4f}, decode {errors[:, PROMPT:].max():.4f}")
    passes = 3 if device == "cuda" else 1 + STEPS  # A replay makes no call.
    assert stats["exact"] + stats["padded"] == sum(stats.values()) == passes * CALLS_PER_PASS
    assert errors.max() < LIMIT
