"""A user's first moments. This runs as a script, so that it can time the import of Rooftile."""

from __future__ import annotations

import importlib
import random
import runpy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

EXAMPLES = Path(__file__).parents[4] / "examples"
READERS = ("huggingface_hub", "safetensors.numpy", "tokenizers", "PIL.Image", "PIL.ImageOps")
_PROMPT_TOKENS = 10


class Stopwatch:
    """Runs from before NumPy is imported, but not while data is read or made."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        importlib.import_module("numpy")

    def paused(self, function: Callable[..., Any], *arguments: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments)
        self._start += time.perf_counter() - start
        return result

    def reading(self) -> dict[str, Any]:
        seconds = time.perf_counter() - self._start
        from rooftile.runtime.observe import counters

        return {"seconds": seconds, **{n: counters[n] for n in ("traced", "compiled", "measured")}}


def example(name: str, model: str, watch: Stopwatch) -> Any:
    """The example's model, with the libraries that read its files left out of the time."""
    for reader in READERS:
        watch.paused(importlib.import_module, reader)
    watch.paused(getattr, importlib.import_module("huggingface_hub"), "hf_hub_download")
    kind = runpy.run_path(str(EXAMPLES / f"{name}.py"))[model]
    names = kind.__init__.__globals__
    read = names["read"]
    names["read"] = lambda *arguments: watch.paused(read, *arguments)
    return kind()


def first_matmul(size: int) -> dict[str, Any]:
    watch = Stopwatch()
    import numpy as np

    from rooftile import ops

    a, b = watch.paused(lambda: np.random.default_rng(0).random((2, size, size), np.float32))
    ops.matmul(a, b)
    return watch.reading()


def first_token() -> dict[str, Any]:
    watch = Stopwatch()
    next(example("gpt2", "GPT2", watch).generate(range(_PROMPT_TOKENS), 1))
    return watch.reading()


def image() -> Any:
    return importlib.import_module("PIL.Image").effect_noise((256, 256), 64)


def first_image() -> dict[str, Any]:
    watch = Stopwatch()
    example("resnet", "ResNet", watch).classify(watch.paused(image))
    return watch.reading()


def new_lengths() -> dict[str, Any]:
    """The most that a first prompt of some length takes over a second one, after one token."""
    model = example("gpt2", "GPT2", Stopwatch())
    next(model.generate(range(_PROMPT_TOKENS), 1))
    edges = {(1 << power) + step for power in range(11) for step in (-1, 0, 1)}
    some = {*range(20), *edges, *random.Random(0).sample(range(model.context), 12)}

    def seconds(length: int) -> float:
        tokens, start = model._checked(range(length), 0), time.perf_counter()
        model.next_token(tokens, 0)
        return time.perf_counter() - start

    lengths = [n for n in sorted(some) if 1 <= n <= model.context]
    waits = {n: seconds(n) - seconds(n) for n in lengths}
    worst = max(waits, key=waits.__getitem__)
    return {"seconds": waits[worst], "remark": f"at {worst} tokens, of {len(lengths)} lengths"}
