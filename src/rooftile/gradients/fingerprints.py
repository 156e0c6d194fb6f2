"""A hash of host memory, which shows whether something has changed it.

It is a sum over the words, each mixed with its address. So an array's is the sum of its parts',
and that of zeros is 0.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from rooftile.language import api as rt
from rooftile.language.launch.binding import BoundLaunch
from rooftile.language.launch.places import OVER
from rooftile.runtime.addresses import address_of
from rooftile.runtime.device import Executable
from rooftile.runtime.differentiating import unrecorded
from rooftile.runtime.observe import unobserved
from rooftile.runtime.settings import settings

MODULUS = 1 << 32
_WORDS = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint32}


@rt.kernel(checked=False)
def fingerprint_words(words: rt.Tensor, first: int, steps: Any, total: rt.Tensor) -> None:
    at = rt.position()
    place = first + at[-1] * (1 if steps[-1] is None else steps[-1])
    for index, step in zip(at[:-1], steps[:-1], strict=True):
        place += index * step
    key = rt.u32(place) * rt.u32(0x9E3779B1)
    key, word = (key ^ key >> 15) | 1, rt.u32(words[at])
    rt.atomic_add(total, 0, word * key ^ rt.mul_hi(word, key))


@cache
def _on_a_row(word: type[np.generic]) -> Executable:
    """The code for dense words, without the cost of a launch that a tape would have to let by."""
    args = np.zeros(2, word), 0, (None,), np.zeros(1, np.uint32)
    with settings(device="cpu"):
        launch = BoundLaunch(fingerprint_words._definition(), (OVER, 2), args, {})
        return launch.specialisation().executable(launch.grid, launch.values)


def fingerprint(view: np.ndarray[Any, Any]) -> int:
    total, word = np.zeros(1, np.uint32), _WORDS[view.itemsize]
    if not view.size:
        return 0
    if (flags := view.flags).forc and flags.aligned:
        row = view.ravel("K").view(word)
        _on_a_row(word)(row.shape, row, address_of(row) // row.itemsize, total)
        return int(total[0])
    # Each element of a broadcast counts once, and the finest axis comes last.
    view = view[(*[slice(None) if stride else slice(1) for stride in view.strides], ...)]
    view = view.transpose(np.argsort([-abs(stride) for stride in view.strides]))
    if view.itemsize == 8 and view.strides[-1:] != (8,):
        view = view[..., None]
    words = np.atleast_1d(view).view(word)
    steps = tuple([stride // words.itemsize for stride in words.strides])
    with unrecorded(), unobserved(), settings(device="cpu"):
        launch = fingerprint_words.over(words.shape)
        launch(words, address_of(words) // words.itemsize, steps, total)
    return int(total[0])
