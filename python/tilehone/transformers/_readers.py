"""Finds the linear layers whose weight a model's own code reads, as Mamba reads `self.dt_proj.weight`."""

import dis
import functools
import inspect
from itertools import pairwise

from torch import nn


def reader_of_weight(model: nn.Module, name: str) -> str | None:
    """The class of a module around the layer `name` whose code reads that layer's `weight`, if there is one."""
    path = name.split(".")
    for depth in range(len(path)):
        kind = type(model.get_submodule(".".join(path[:depth])))
        if any(path[-1] in _layers_read_by(base) for base in kind.__mro__):
            return kind.__name__
    return None


@functools.cache
def _layers_read_by(kind: type) -> frozenset[str]:
    """Each `x` for which a method has `.x.weight`. Methods that initialise weights do not run after a conversion."""
    names = set()
    for method_name, method in vars(kind).items():
        if inspect.isfunction(method) and "init" not in method_name:
            steps = [step for step in dis.get_instructions(inspect.unwrap(method)) if step.opname != "EXTENDED_ARG"]
            for first, second in pairwise(steps):
                if first.opname == second.opname == "LOAD_ATTR" and second.argval == "weight":
                    names.add(first.argval)
    return frozenset(names)
