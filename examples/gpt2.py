"""GPT-2, with all of its arithmetic in Rooftile.

    pip install huggingface_hub safetensors tokenizers
    python examples/gpt2.py "The roofline model says" --tokens 32

The first run tunes each shape of matmul, and later runs find the results in the store.
"""

import argparse
import json
import math
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import rooftile as rt
from rooftile import ops

MODEL = "distilbert/distilgpt2"
# What this file takes for granted. Where a config leaves one out, these are the defaults too.
ARCHITECTURE = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
LAYER_PARTS = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")


@rt.function
def gelu(v):
    return 0.5 * v * (1 + rt.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v * v * v)))


@rt.kernel
def embed(tokens: rt.Tensor, start, words: rt.Tensor, places: rt.Tensor, out: rt.Tensor):
    row, col = rt.position()
    out[row, col] = words[tokens[row], col] + places[start + row, col]


@rt.kernel
def add_to(total: rt.Tensor, term: rt.Tensor):
    row, col = rt.position()
    total[row, col] += term[row, col]


@rt.kernel
def remember(qkv: rt.Tensor, start, keys: rt.Tensor, values: rt.Tensor):
    head, row, col = rt.position()
    keys[head, start + row, col] = qkv[1, head, row, col]
    values[head, start + row, col] = qkv[2, head, row, col]


@rt.kernel
def scale_and_mask(scores: rt.Tensor, scale, start):
    head, row, col = rt.position()
    scores[head, row, col] = scores[head, row, col] * scale if col <= start + row else -math.inf


def read(model: str, name: str, parse):
    """One file of a model, from a folder or else from the Hugging Face hub."""
    try:
        is_folder = Path(model).is_dir()
        return parse(str(Path(model, name)) if is_folder else hf_hub_download(model, name))
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise rt.Error(
            f"cannot read {name} of {model!r}: {error}\nGive a model's name on the hub, or a "
            "folder that holds config.json, tokenizer.json and model.safetensors."
        ) from None


class Workspace:
    """What a pass over `rows` tokens writes between one op and the next."""

    def __init__(self, rows: int, width: int, hidden: int, heads: int):
        self.rows = rows
        self.x, self.normed, self.mixed, self.update = np.empty((4, rows, width), np.float32)
        self.hidden = np.empty((rows, hidden), np.float32)
        self.qkv = np.empty((rows, 3 * width), np.float32)
        # Views with the heads first.
        self.qkv_heads = self.qkv.reshape(rows, 3, heads, -1).transpose(1, 2, 0, 3)
        self.mixed_heads = self.mixed.reshape(rows, heads, -1).transpose(1, 0, 2)


class GPT2:
    def __init__(self, model: str = MODEL):
        config = read(model, "config.json", lambda path: dict(json.loads(Path(path).read_bytes())))
        for name, expected in ARCHITECTURE.items():
            if config.get(name, expected) != expected:
                raise rt.Error(f"{model!r} has {name} = {config[name]!r}, not {expected!r}")
        self.tokenizer = read(model, "tokenizer.json", Tokenizer.from_file)
        weights = {
            name.removeprefix("transformer."): array.astype(np.float32, copy=False)
            for name, array in read(model, "model.safetensors", load_file).items()
        }

        def part(name):
            return weights[f"{name}.weight"], weights[f"{name}.bias"]

        try:
            self.heads, self.eps = config["n_head"], config["layer_norm_epsilon"]
            self.words, self.places = weights["wte.weight"], weights["wpe.weight"]
            self.final_norm = part("ln_f")
            self.layers = [
                [part(f"h.{layer}.{name}") for name in LAYER_PARTS]
                for layer in range(config["n_layer"])
            ]
            self.hidden = len(weights["h.0.mlp.c_fc.bias"])
        except KeyError as error:
            raise rt.Error(f"{model!r} is not a whole GPT-2: it has no {error}") from None
        self.end_token = config.get("eos_token_id")
        self.context, self.width = self.places.shape
        shape = (2, self.heads, self.context, self.width // self.heads)
        self.cache = [tuple(np.empty(shape, np.float32)) for _ in self.layers]
        self.scores = np.empty((2, self.heads * self.context**2), np.float32)
        self.work = Workspace(1, self.width, self.hidden, self.heads)

    def attend(self, queries, keys, values, out):
        """Causal attention, by [head, token, channel]. The queries are the last tokens'."""
        (heads, rows, channels), seen = queries.shape, keys.shape[1]
        scores, shares = self.scores[:, : heads * rows * seen].reshape(2, heads, rows, seen)
        ops.matmul(queries, keys.mT, out=scores)
        scale_and_mask.over(scores.shape)(scores, channels**-0.5, seen - rows)
        ops.matmul(ops.softmax(scores, out=shares), values, out=out)

    def states(self, tokens: np.ndarray, start: int) -> np.ndarray:
        """The final state of each token, after the `start` tokens that the cache holds."""
        if self.work.rows != len(tokens):
            self.work = Workspace(len(tokens), self.width, self.hidden, self.heads)
        work, x, end = self.work, self.work.x, start + len(tokens)
        add, store = add_to.over(x.shape), remember.over(work.mixed_heads.shape)

        def norm(part):
            return ops.layer_norm(x, *part, self.eps, out=work.normed)

        def linear(inputs, part, out, epilogue=None):
            return ops.matmul(inputs, part[0], bias=part[1], epilogue=epilogue, out=out)

        embed.over(x.shape)(tokens, start, self.words, self.places, x)
        for layer, (keys, values) in zip(self.layers, self.cache, strict=True):
            attention_norm, to_qkv, from_heads, mlp_norm, widen, narrow = layer
            linear(norm(attention_norm), to_qkv, work.qkv)
            store(work.qkv_heads, start, keys, values)
            self.attend(work.qkv_heads[0], keys[:, :end], values[:, :end], work.mixed_heads)
            add(x, linear(work.mixed, from_heads, work.update))
            linear(norm(mlp_norm), widen, work.hidden, gelu)
            add(x, linear(work.hidden, narrow, work.update))
        return norm(self.final_norm)

    def logits(self, prompt: Sequence[int]) -> np.ndarray:
        """For each token of the prompt, the scores of every token that could follow it."""
        return ops.matmul(self.states(self._checked(prompt, 0), 0), self.words.T)

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        """The likeliest next token, `count` times or until the text ends."""
        tokens, start = self._checked(prompt, count), 0
        logits, best = np.empty((1, len(self.words)), np.float32), np.empty(1, np.int64)
        for _ in range(count):
            ops.matmul(self.states(tokens, start)[-1:], self.words.T, out=logits)
            start += len(tokens)
            tokens = ops.argmax(logits, axis=1, out=best)
            yield (token := int(best[0]))
            if token == self.end_token:
                return

    def _checked(self, prompt: Sequence[int], count: int) -> np.ndarray:
        if len(prompt) == 0 or count < 0:
            raise rt.Error("the prompt must not be empty, nor the count of new tokens negative")
        if len(prompt) + count > self.context:
            raise rt.Error(
                f"a prompt of {len(prompt)} tokens and {count} new ones do not fit the model's "
                f"context of {self.context}. Shorten the prompt, or ask for fewer tokens."
            )
        return np.array(prompt, np.int64)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Continue a text with GPT-2, greedily.")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=32, help="how many to add, at most")
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    args = parser.parse_args(argv)
    try:
        model = GPT2(args.model)
        prompt, start = model.tokenizer.encode(args.prompt).ids, time.perf_counter()
        tokens = list(model.generate(prompt, args.tokens))
    except rt.Error as error:
        sys.exit(f"error: {error}")
    seconds = time.perf_counter() - start
    print(model.tokenizer.decode(prompt + tokens))
    print(
        f"{len(tokens)} tokens in {seconds:.2f} s, with any compiling and tuning", file=sys.stderr
    )


if __name__ == "__main__":
    main()
