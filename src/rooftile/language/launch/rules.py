"""How the launch lists of kernels and ops read their arguments."""

from __future__ import annotations

import functools
import operator
from typing import Any

from rooftile.errors import LaunchError
from rooftile.language.launch.arguments import Constant, Inline, Split, describe_constant
from rooftile.language.watching.constants import is_immutable
from rooftile.runtime.lists.description import ArgumentForm, Handling, Undescribable
from rooftile.runtime.lists.reading import ListRules, Match


def _is_described_by(signature: Constant, x: Any) -> bool:
    return bool(describe_constant(x, "", [], []) == signature)


class LaunchRules(ListRules):
    """What is no array, number or container is a compile-time value."""

    def handling_of(self, x: Any) -> Handling:
        if hasattr(type(x), "_launch"):
            return Handling(ArgumentForm.PARTS, operator.methodcaller("_launch"), Split)
        return super().handling_of(x)

    def match(self, x: Any) -> Match:
        if type(x) is str:
            return Match(x.__eq__, x)
        try:
            signature = describe_constant(x, "", [], [])
        except LaunchError as error:
            raise Undescribable(str(error)) from None
        lasting = not isinstance(signature, Inline) and is_immutable(x)
        return Match(functools.partial(_is_described_by, signature), x if lasting else None)
