"""Where a tuning result is filed, and how much of it is readable. This is part of the format."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

WITHHELD = "…"
QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""

_QUALIFIER = re.compile(rf"({QUOTED})|(?<![\w.])(?:[A-Za-z_<][\w<>]*\.)+|(?<!\w)[A-Z_]\w*(?=\()")
_ARRAY = re.compile(rf"{QUOTED}|: ((?:b?[fiu]\d\w*|bool)\[[\d, ·]*\])")


def digest(*parts: str) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=12).hexdigest()


def unqualified(text: str) -> str:
    """A value's description without its modules and classes, which may move or be renamed."""
    return _QUALIFIER.sub(lambda found: found[1] or "", text)


class Address(NamedTuple):
    """The first words of a row's key. In their order, like problems are neighbours."""

    function: str  # with the device
    kind: str  # the key, less its sizes
    grain: str  # "coarse" if the sizes are powers of two, or else "fine"
    scale: str  # grows with the sizes
    key: str

    @classmethod
    def of(cls, device: str, group: str, text: str, kind: str, sizes: Sequence[int]) -> Address:
        grain = "fine" if any(size & (size - 1) for size in sizes) else "coarse"
        scale = round(100 * sum(math.log2(abs(size) + 1) for size in sizes))
        return cls(digest(device, group), digest(kind), grain, f"{scale:07}", digest(text))

    def row_key(self, fingerprint: str) -> str:
        return " ".join((*self, fingerprint))


def label(function: str, text: str) -> str:
    """The function and the arrays of a key. Anything else in it may be a caller's text."""
    arrays = filter(None, _ARRAY.findall(text))
    return f"{function}({', '.join(arrays)}) {digest(text)[:6]}"


def numbers_only(config: Mapping[str, object]) -> dict[str, object]:
    """A function that gives the configs may have put a caller's text in them."""
    return {name: WITHHELD if isinstance(v, str) else v for name, v in config.items()}
