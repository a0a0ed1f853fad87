"""Checks that run once for each form of a call, because they would take nearly half of an eager call's time."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ._native import form_of

Check = TypeVar("Check", bound=Callable[..., tuple[tuple[Any, ...], Any]])

# This is room for each token count of a server's largest batch.
_MOST_FORMS = 1 << 14


def once_per_form(check: Check) -> Check:
    """Skips `check(tensors, *settings)` where tensors of the same form have passed it, and needed no conversion.

    It must give the tensors, converted if need be, and what it found. It may look at their devices, types, shapes,
    strides, alignment and lazy negation, but never at their values.
    """
    known: dict[object, object] = {}

    def checked(tensors: tuple[Any, ...], *settings: object) -> tuple[tuple[Any, ...], Any]:
        form = form_of(tensors)
        found = known.get((form, settings))
        if found is not None:
            return tensors, found
        converted, found = check(tensors, *settings)
        if form is not None and all(map(operator.is_, tensors, converted)):
            if len(known) >= _MOST_FORMS:
                known.clear()
            known[form, settings] = found
        return converted, found

    return cast(Check, checked)
