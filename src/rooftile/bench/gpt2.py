"""The GPT-2 example beside `transformers`. It needs a checkout, where the example lives."""

from __future__ import annotations

import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rooftile.bench.suite import SPREAD, Column, Request, ResultTable, find_peer
from rooftile.bench.timing import Contender, compare
from rooftile.errors import Error

EXAMPLE = Path(__file__).parents[3] / "examples" / "gpt2.py"
PROMPT = "Alan Turing theorized that computers would one day become"
NEW_TOKENS, PREFILL_TOKENS = 32, 128

_COLUMNS = (
    Column("case", "{case}"),
    Column("Rooftile", "{rooftile_ms:.1f}"),
    Column("beside", "{peer}"),
    Column("its time", "{peer_ms:.1f}"),
    Column("ratio", "{ratio:.2f}"),
    SPREAD,
)
Run = Callable[[], Any]


def _row(case: str, ours: Run, peer: str, theirs: Run, tolerance: float | None) -> dict[str, Any]:
    results = np.asarray(ours()), np.asarray(theirs())
    if tolerance is not None and np.abs(results[0] - results[1]).max() > tolerance:
        raise Error(f"{case}: Rooftile and {peer} disagree")
    timings = compare({"rooftile": Contender(ours), peer: Contender(theirs)})
    ratio = timings.speedup("rooftile", over=peer)
    times = {"rooftile_ms": timings.seconds("rooftile"), "peer_ms": timings.seconds(peer)}
    row = {"case": case, "peer": peer} | {key: 1e3 * seconds for key, seconds in times.items()}
    return row | {"ratio": ratio.median, "least": ratio.least, "greatest": ratio.greatest}


def run(request: Request) -> list[ResultTable]:
    decode, prefill, int8 = cases = (
        f"gpt2: decode {NEW_TOKENS} tokens",
        f"gpt2: prefill {PREFILL_TOKENS} tokens",
        f"gpt2: decode {NEW_TOKENS} tokens, int8",
    )
    if not any(map(request.wants, cases)):
        return []
    torch, transformers = find_peer("torch"), find_peer("transformers")
    if not (torch and transformers and EXAMPLE.exists()):
        request.progress("skipping GPT-2, which needs a checkout and its `examples` extra")
        return []
    example = runpy.run_path(str(EXAMPLE))
    model = example["GPT2"]()
    peer = transformers.AutoModelForCausalLM.from_pretrained(example["MODEL"])
    prompt = model.tokenizer.encode(PROMPT).ids
    text = np.random.default_rng(0).integers(model.vocabulary, size=PREFILL_TOKENS).tolist()

    def generating(model: Any) -> Run:
        return lambda: list(model.generate(prompt, NEW_TOKENS))

    def peer_generates() -> Any:
        options = {"max_new_tokens": NEW_TOKENS, "pad_token_id": model.end_token}
        return peer.generate(torch.tensor([prompt]), do_sample=False, **options)[0, len(prompt) :]

    def peer_prefills() -> Any:
        return peer(torch.tensor([text])).logits[0]

    rows = []
    with torch.inference_mode():
        for case in filter(request.wants, cases):
            request.progress(case)
            if case == decode:
                rows.append(_row(case, generating(model), "transformers", peer_generates, 0))
            elif case == prefill:
                ours = partial(model.logits, text)
                rows.append(_row(case, ours, "transformers", peer_prefills, 2e-3))
            elif case == int8:  # whose text may differ: the tests check its perplexity
                quantised = generating(example["GPT2"](int8=True))
                rows.append(_row(case, quantised, "Rooftile f32", generating(model), None))
    return [
        ResultTable("gpt2", "distilgpt2: milliseconds, and the ratio of speeds", _COLUMNS, rows)
    ]
