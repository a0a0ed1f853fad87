import pytest
import torch
import torch.nn.functional as F

import tilehone
from plain_torch import Experts, same_bits
from tilehone import Routing

SCORES = {"softmax": lambda z: z.softmax(-1), "sigmoid": torch.sigmoid, "sqrtsoftplus": lambda z: F.softplus(z).sqrt()}


def in_torch(logits, routing):
    scores = SCORES[routing.score](logits.double())
    choices = (scores if routing.bias is None else scores + routing.bias).unflatten(-1, (routing.groups, -1))
    standings = choices.topk(1 if routing.bias is None else 2).values.sum(-1)
    is_out = torch.ones_like(standings).bool().scatter(-1, standings.topk(routing.topk_groups).indices, False)
    ids = choices.masked_fill(is_out[..., None], -torch.inf).flatten(-2).topk(routing.topk).indices
    weights = scores.gather(-1, ids)
    return (weights / weights.sum(-1, keepdim=True) if routing.renormalize else weights).float() * routing.scale, ids


def assert_routes(got, want):
    assert (got[0].dtype, got[1].dtype) == (torch.float32, torch.int32)
    assert torch.equal(got[1].long(), want[1])
    torch.testing.assert_close(got[0], want[0], rtol=1e-5, atol=0)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(("biased", "groups", "renormalize"), [(False, 1, True), (True, 8, True), (False, 4, False)])
def test_routing_is_what_torch_computes(device, score, biased, groups, renormalize):
    bias = torch.randn(96, device=device) / 50 if biased else None
    routing = Routing(6, score, bias, groups, max(1, groups // 2), renormalize, 2.5)
    logits = torch.randn(96, 3, 7, device=device).permute(1, 2, 0)
    assert_routes(tilehone.route(logits, routing), in_torch(logits, routing))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_ties_go_to_the_lower_index_and_padding_goes_nowhere(device, dtype):
    logits = torch.tensor([[0, 1, 1, 1], [5, 5, 5, 5]], device=device).to(dtype)
    weights, ids = tilehone.route(logits, Routing(2), padding=torch.tensor([False, True], device=device))
    assert (weights.tolist(), ids.tolist()) == ([[0.5, 0.5], [0, 0]], [[1, 2], [-1, -1]])
    assert tilehone.route(logits[:0], Routing(2))[1].shape == (0, 2)


@pytest.mark.parametrize("tokens", [0, 1, 8, 40])
@pytest.mark.parametrize("weights", ["fp8", "mxfp4"])
def test_routed_moe_has_the_bits_of_route_and_moe(device, weights, tokens):
    layer = Experts(device, weights)
    x, count = layer.inputs(tokens)[0], layer.packed.experts
    ids = torch.arange(2 * count, device=device, dtype=torch.int32)
    mapped = {"expert_map": (ids // 2).where(ids % 2 == 0, -1), "activation": "swiglu"}
    for choices, options in ((count, {}), (2 * count, mapped), (2 * count, {"expert_mask": ids % 2})):
        logits, padding = torch.randn(tokens, choices, device=device), torch.arange(tokens, device=device) % 3 == 2
        routing = Routing(2, "sigmoid", torch.randn(choices, device=device) / 10, scale=2.5)
        want = tilehone.moe(x, layer.packed, *tilehone.route(logits, routing, padding=padding), **options)
        assert same_bits(tilehone.routed_moe(x, layer.packed, logits, routing, padding=padding, **options), want)


def test_both_compile_to_one_graph(device):
    layer = Experts(device)
    x, routing = layer.inputs(5)[0], Routing(2, "sigmoid", torch.rand(layer.packed.experts, device=device))

    def block(x):
        logits = x[:, : layer.packed.experts].float()
        return tilehone.routed_moe(x, layer.packed, logits, routing), *tilehone.route(logits, routing)

    torch.compiler.reset()
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    assert all(same_bits(got, want) for got, want in zip(compiled(x), block(x), strict=True))


def test_aiters_functions_fill_the_tensors_that_they_are_given(device):
    logits, bias = torch.randn(5, 64, device=device), torch.randn(64, device=device) / 10
    weights, ids = torch.zeros(8, 5, device=device)[:, :4], torch.zeros(8, 4, dtype=torch.int32, device=device)
    assert_routes(tilehone.fused_topk(logits, logits, 4, False), in_torch(logits, Routing(4, renormalize=False)))
    got = tilehone.fused_topk(logits, logits, 4, True, ids, weights)
    assert got[0] is weights and got[1] is ids
    assert_routes((weights[:5], ids[:5]), in_torch(logits, Routing(4)))
    tilehone.biased_grouped_topk(logits, bias, weights, ids, 8, 2, True, 2.5)
    assert_routes((weights[:5], ids[:5]), in_torch(logits, Routing(4, "sigmoid", bias, 8, 2, True, 2.5)))
    with pytest.raises(ValueError, match="`topk_ids`"):
        tilehone.fused_topk(logits, logits, 4, True, ids.long())


def test_what_is_wrong_is_named(device):
    layer, logits = Experts(device), torch.randn(3, 8, device=device)
    for name, routing in [
        ("topk", Routing(9)),
        ("topk", Routing(-1)),
        ("score", Routing(2, "tanh")),
        ("bias", Routing(2, bias=logits[0, :7])),
        ("groups", Routing(2, groups=3)),
        ("topk_groups", Routing(2, groups=2, topk_groups=3)),
        ("scale", Routing(2, scale=torch.inf)),
    ]:
        with pytest.raises(ValueError, match=f"`{name}`"):
            tilehone.route(logits, routing)
    with pytest.raises(ValueError, match="`padding`"):
        tilehone.route(logits, Routing(2), padding=torch.zeros(3, device=device))
    with pytest.raises(TypeError, match="`routing`"):
        tilehone.route(logits, 2)
    for wrong in (torch.randn(3, layer.packed.experts + 1), torch.randn(2, layer.packed.experts)):
        with pytest.raises(ValueError, match="`logits`"):
            tilehone.routed_moe(layer.inputs(3)[0], layer.packed, wrong.to(device), Routing(2))
