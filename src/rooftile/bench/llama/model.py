"""The Llama example: its speed, perplexity, memory and first token. It needs a checkout."""

from __future__ import annotations

import runpy
import tempfile
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from rooftile import ops
from rooftile.bench.llama.products import BANDWIDTH, share_of_bandwidth
from rooftile.bench.suite import SPREAD, Column, Request, ResultTable, find_peer, in_new_process
from rooftile.bench.timing import ROUNDS, Timings, settle
from rooftile.errors import Error

EXAMPLE = Path(__file__).parents[4] / "examples" / "llama.py"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PROMPT_TOKENS, NEW_TOKENS = 128, 32
TEXT_TOKENS, WINDOW = 8000, 500
WEIGHTS = "f32", "f16", "int8", "int4"

_CASE = Column("case", "{case}")
_SPEED = (
    _CASE,
    Column("Rooftile", "{rooftile:.0f}"),
    BANDWIDTH,
    Column("llama.cpp", "{peer:.0f}"),
    Column("ratio", "{ratio:.2f}"),
    SPREAD,
)
_QUALITY = _CASE, Column("Rooftile", "{rooftile:.3f}"), Column("llama.cpp", "{peer:.3f}")
_START = (
    _CASE,
    Column("first token, s", "{first_token_s:.1f}"),
    Column("weights and cache, MB", "{held_mb:.0f}"),
    Column("peak beyond them, MB", "{extra_mb:.0f}"),
)


@cache
def _example() -> dict[str, Any]:
    return runpy.run_path(str(EXAMPLE))


def _model(name: str, weights: str) -> Any:
    model = _example()["Llama"](name, weights)
    model.end_tokens = []
    return model


def _text(name: str) -> list[int]:
    folder = _example()["Checkpoint"](name).folder
    tokenizer = _example()["Tokenizer"].from_file(str(folder / "tokenizer.json"))
    return list(tokenizer.encode("".join(topics.values())[: 10 * TEXT_TOKENS]).ids[:TEXT_TOKENS])


def _read_for_a_token(model: Any, length: int) -> int:
    """Bytes of weights, and of a cache with so many tokens."""
    parts = [model.head, *(part for layer in model.layers for part in layer)]
    weights = sum(part[0].nbytes for part in parts if isinstance(part, tuple))
    return int(weights + sum(x[:, :length].nbytes for pair in model.cache for x in pair))


def _generate(model: Any, prompt: list[int]) -> tuple[list[int], dict[str, float]]:
    """The new tokens, and the seconds for each token of the prompt and for each later one."""
    times, tokens = [time.perf_counter()], []
    for token in model.generate(prompt, 1 + NEW_TOKENS):
        times.append(time.perf_counter())
        tokens.append(token)
    prefill, decode = (times[1] - times[0]) / len(prompt), (times[-1] - times[1]) / NEW_TOKENS
    return tokens, {"prefill": prefill, "decode": decode}


def _speed(case: str, name: str, weights: str, peers: list[Any]) -> Iterator[dict[str, Any]]:
    """In each round the peer's time is that of its best set-up."""
    prompt, models = _text(name)[:PROMPT_TOKENS], [_model(name, weights), *peers]
    answers = [_generate(model, prompt)[0] for model in models]
    if weights == "f32" and peers and answers[0][:8] != answers[1][:8]:
        raise Error(f"{case}: Rooftile and llama.cpp disagree")
    rounds: list[list[dict[str, float]]] = [[] for _ in models]
    for turn in range(ROUNDS):
        for model, found in list(zip(models, rounds, strict=True))[:: -1 if turn % 2 else 1]:
            settle()
            found.append(_generate(model, prompt)[1])
    for phase in ("decode", "prefill"):
        ours, *theirs = ([times[phase] for times in found] for found in rounds)
        timings = Timings({"rooftile": ours, "peer": list(map(min, zip(*theirs, strict=True)))})
        row: dict[str, Any] = {
            "case": f"{case}, {phase}",
            "rooftile": 1 / timings.seconds("rooftile"),
        }
        if phase == "decode":
            read = _read_for_a_token(models[0], PROMPT_TOKENS + NEW_TOKENS // 2)
            row |= share_of_bandwidth(read, timings.seconds("rooftile"))
        if peers:
            ratio = timings.speedup("rooftile", over="peer")
            row |= {"peer": 1 / timings.seconds("peer"), "ratio": ratio.median}
            row |= {"least": ratio.least, "greatest": ratio.greatest}
        yield row


def _perplexity(model: Any, text: list[int]) -> float:
    """Each window starts with an empty cache, and all its tokens but the first are scored."""
    losses = []
    for start in range(0, len(text), WINDOW):
        window = text[start : start + WINDOW]
        logits = np.asarray(model.logits(window))[:-1]
        losses.append(ops.logsumexp(logits, 1) - logits[np.arange(len(logits)), window[1:]])
    return float(np.exp(np.concatenate(losses).mean(dtype=np.float64)))


def start_up(name: str, weights: str) -> dict[str, float]:
    """In a new process with an empty store. The peak is the whole process's, loading included."""
    model, times = _model(name, weights), [time.perf_counter()]
    for _ in model.generate(list(range(PROMPT_TOKENS)), NEW_TOKENS):
        times.append(time.perf_counter())
    held = _read_for_a_token(model, PROMPT_TOKENS + NEW_TOKENS)
    row = {"first_token_s": times[1] - times[0], "held_mb": held / 1e6}
    if (status := Path("/proc/self/status")).exists():
        peak = next(line for line in status.read_text().splitlines() if line.startswith("VmHWM"))
        row["extra_mb"] = (1024 * int(peak.split()[1]) - held) / 1e6
    return row


class _Peer:
    """Writes llama.cpp's files as they are needed. Without its packages, it gives no models."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.path = name, folder / "f32.gguf"

    def models(self, weights: str, *setups: dict[str, bool]) -> list[Any]:
        if not (find_peer("llama_cpp") and find_peer("gguf")):
            return []
        from rooftile.bench.llama import with_llama_cpp

        if not self.path.exists():
            with_llama_cpp.write_gguf(_example()["Checkpoint"](self.name), self.path)
        path = with_llama_cpp.converted(self.path, weights)
        return [with_llama_cpp.LlamaCpp(path, **setup) for setup in setups]


def run(request: Request) -> list[ResultTable]:
    if not (EXAMPLE.exists() and all(map(find_peer, ("tokenizers", "safetensors", "jinja2")))):
        request.progress("skipping the model, which needs a checkout and its `examples` extra")
        return []
    speed: list[dict[str, Any]] = []
    quality, start = [], []
    for name in [_example()["MODEL"], *[LARGER_MODEL] * request.more]:
        with tempfile.TemporaryDirectory() as folder:
            peer, short = _Peer(name, Path(folder)), name.split("/")[1].removesuffix("-Instruct")
            for weights in WEIGHTS:
                if request.wants(case := f"speed: {short} {weights}"):
                    request.progress(case)
                    peers = peer.models(weights, {}, {"flash_attention": True})
                    speed += _speed(case, name, weights, peers)
                if request.wants(case := f"perplexity: {short} {weights}") and "int" in weights:
                    request.progress(case)
                    models = _model(name, weights), *peer.models(weights, {"all_logits": True})
                    found = [_perplexity(model, _text(name)) for model in models]
                    quality.append(
                        {"case": case, **dict(zip(("rooftile", "peer"), found, strict=False))}
                    )
                if request.wants(case := f"start: {short} {weights}") and weights in (
                    "f32",
                    "int4",
                ):
                    request.progress(case)
                    row = in_new_process(start_up, name, weights, store=f"{folder}/{weights}")
                    start.append({"case": case, **row})
    after = f"{NEW_TOKENS} tokens after a prompt of {PROMPT_TOKENS}"
    return [
        ResultTable("speed", f"Tokens a second, for {after}", _SPEED, speed),
        ResultTable(
            "perplexity", f"Perplexity on {TEXT_TOKENS} tokens of Python's help", _QUALITY, quality
        ),
        ResultTable("start", "From an empty store, with the weights loaded", _START, start),
    ]
