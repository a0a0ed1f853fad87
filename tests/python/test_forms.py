"""A call that repeats an earlier one's form skips its checks, so no other call may be taken for it."""

import random
from unittest.mock import Mock

import pytest
import torch

import tilehone
from plain_torch import Experts, column_major, misaligned, same_bits
from tilehone import _forms


def negated(t):
    return torch._neg_view(-t)


DISGUISES = [torch.clone, misaligned, column_major, negated]


@pytest.mark.parametrize("routes", [False, True])
def test_the_same_values_give_the_same_bits_in_any_order_of_forms(device, routes):
    experts, draw = Experts(device), random.Random(0)
    x, gains, ids = experts.inputs(4)
    operands = (x, torch.randn(4, 4).to(device), torch.rand(4).to(device)) if routes else (x, gains, ids)

    def call(x, *routing):
        if routes:
            return tilehone.routed_moe(x, experts.packed, routing[0], tilehone.Routing(2, "sigmoid", routing[1]))
        return tilehone.moe(x, experts.packed, *routing)

    want = call(*operands)
    for _ in range(60):
        assert same_bits(call(*(draw.choice(DISGUISES)(operand) for operand in operands)), want)


@pytest.mark.parametrize(
    ("place", "spoil", "complaint"),
    [
        (0, lambda x: x.view(torch.int16), "`x`: is torch.int16"),
        (0, lambda x: x.view(8, -1), "`x`: has shape"),
        (0, lambda x: None, "`x`: is NoneType"),
        (1, lambda gains: gains.view(torch.int32), "`topk_weight`: is torch.int32"),
        (1, lambda gains: gains.to("meta"), "`topk_weight`: is on meta"),
        (2, lambda ids: ids.view(2, 4), "`topk_ids`: has shape"),
        (2, lambda ids: ids.tolist(), "`topk_ids`: is list"),
    ],
)
def test_a_bad_call_is_refused_after_a_good_one_that_it_resembles(device, place, spoil, complaint):
    experts = Experts(device)
    operands = list(experts.inputs(4))
    tilehone.moe(operands[0], experts.packed, *operands[1:])
    operands[place] = spoil(operands[place])
    with pytest.raises((TypeError, ValueError), match=complaint):
        tilehone.moe(operands[0], experts.packed, *operands[1:])


def test_a_form_is_checked_once_until_others_crowd_it_out(monkeypatch):
    monkeypatch.setattr(_forms, "_MOST_FORMS", 3)
    check = Mock(side_effect=lambda tensors, setting: (tensors, len(tensors[0]) + setting))
    checked = _forms.once_per_form(check)
    calls = [(1, 0), (1, 0), (1, 5), (2, 0), (1, 0), (3, 0), (1, 0)]
    seen = [(checked((torch.ones(size), None), setting)[1], check.call_count) for size, setting in calls]
    assert seen == [(1, 1), (1, 1), (6, 2), (2, 3), (1, 3), (3, 4), (1, 5)]
