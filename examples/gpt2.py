"""GPT-2, with all of its arithmetic in Rooftile.

    pip install '.[examples]'
    python examples/gpt2.py "The roofline model says" --tokens 32 [--int8] [--device wgpu:0]

The first run compiles a few kernels, and later runs find them in the store.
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
def embed(tokens: rt.Tensor, words, first_word, places: rt.Tensor, out: rt.Tensor):
    """`words` is one piece of the table, plain or quantised. Other tokens' rows are left alone."""
    row, col = rt.position()
    word = tokens[row] - first_word
    if 0 <= word < words.shape[0]:
        out[row, col] = words[word, col] + places[row, col]


@rt.kernel
def add_to(total: rt.Tensor, term: rt.Tensor):
    row, col = rt.position()
    total[row, col] += term[row, col]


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


class GPT2:
    def __init__(self, model: str = MODEL, *, int8: bool = False, device: str = "cpu"):
        self.device, self.int8 = rt.device(device), int8
        config = read(model, "config.json", lambda path: dict(json.loads(Path(path).read_bytes())))
        for name, expected in ARCHITECTURE.items():
            if config.get(name, expected) != expected:
                raise rt.Error(f"{model!r} has {name} = {config[name]!r}, not {expected!r}")
        self.tokenizer = read(model, "tokenizer.json", Tokenizer.from_file)
        weights = {
            name.removeprefix("transformer."): array.astype(np.float32, copy=False)
            for name, array in read(model, "model.safetensors", load_file).items()
        }

        def norm(name):
            return self.put(weights[f"{name}.weight"]), self.put(weights[f"{name}.bias"])

        def linear(name):
            return self.matrix(weights[f"{name}.weight"].T).T, self.put(weights[f"{name}.bias"])

        try:
            self.heads, self.eps = config["n_head"], config["layer_norm_epsilon"]
            words, self.places = weights["wte.weight"], self.put(weights["wpe.weight"])
            self.final_norm = norm("ln_f")
            self.layers = [
                [(norm if "ln" in name else linear)(f"h.{layer}.{name}") for name in LAYER_PARTS]
                for layer in range(config["n_layer"])
            ]
            self.hidden = len(weights["h.0.mlp.c_fc.bias"])
        except KeyError as error:
            raise rt.Error(f"{model!r} is not a whole GPT-2: it has no {error}") from None
        self.end_token = config.get("eos_token_id")
        self.vocabulary, (self.context, self.width) = len(words), self.places.shape
        # A GPU may bind less at once than the whole table of words takes.
        pieces = rt.cdiv(words.nbytes, self.device.properties.max_array_bytes or words.nbytes)
        rows = rt.cdiv(len(words), pieces)
        self.words = {at: self.matrix(words[at : at + rows]) for at in range(0, len(words), rows)}
        # Each layer's query, key and value of every token so far.
        self.cache = [self.empty(self.context, 3 * self.width) for _ in self.layers]

    def put(self, array: np.ndarray):
        return rt.asarray(array, self.device)

    def empty(self, *shape: int):
        return rt.empty(shape, rt.f32, self.device)

    def matrix(self, rows: np.ndarray):
        """Weights with one row for each output, which decoding reads from start to end."""
        placed = self.put(np.ascontiguousarray(rows))
        return ops.quantize(placed, "int8") if self.int8 else placed

    def states(self, tokens, start: int):
        """The final state of each token, after the `start` tokens that the cache holds."""
        rows, end = len(tokens), start + len(tokens)
        x, mixed = self.empty(rows, self.width), self.empty(rows, self.width)
        by_head = mixed.reshape(rows, self.heads, -1).transpose(1, 0, 2)
        add = add_to.over(x.shape)

        def norm(part):
            return ops.layer_norm(x, *part, self.eps)

        def linear(inputs, part, **options):
            return ops.matmul(inputs, part[0], bias=part[1], **options)

        for first_word, words in self.words.items():
            embed.over(x.shape)(tokens, words, first_word, self.places[start:end], x)
        for layer, cache in zip(self.layers, self.cache, strict=True):
            attention_norm, to_qkv, from_heads, mlp_norm, widen, narrow = layer
            linear(norm(attention_norm), to_qkv, out=cache[start:end])
            q, k, v = cache[:end].reshape(end, 3, self.heads, -1).transpose(1, 2, 0, 3)
            ops.attention(q[:, start:], k, v, causal="end", out=by_head)
            add(x, linear(mixed, from_heads))
            add(x, linear(linear(norm(mlp_norm), widen, epilogue=gelu), narrow))
        return norm(self.final_norm)

    def scores(self, states):
        out = self.empty(len(states), self.vocabulary)
        for first, words in self.words.items():
            ops.matmul(states, words.T, out=out[:, first : first + words.shape[0]])
        return out

    @rt.graph
    def next_token(self, tokens, start: int):
        """All of a step's launches are recorded once, and then replayed by one native call."""
        return ops.argmax(self.scores(self.states(tokens, start)[-1:]), axis=1)

    def logits(self, prompt: Sequence[int]):
        """For each token of the prompt, the scores of every token that could follow it."""
        return self.scores(self.states(self._checked(prompt, 0), 0))

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        """The likeliest next token, `count` times or until the text ends."""
        tokens, start = self._checked(prompt, count), 0
        for _ in range(count):
            tokens, start = self.next_token(tokens, start), start + len(tokens)
            yield (token := int(tokens[0]))
            if token == self.end_token:
                return

    def _checked(self, prompt: Sequence[int], count: int):
        if len(prompt) == 0 or count < 0:
            raise rt.Error("the prompt must not be empty, nor the count of new tokens negative")
        if len(prompt) + count > self.context:
            raise rt.Error(
                f"a prompt of {len(prompt)} tokens and {count} new ones do not fit the model's "
                f"context of {self.context}. Shorten the prompt, or ask for fewer tokens."
            )
        if not 0 <= min(prompt) <= max(prompt) < self.vocabulary:
            raise rt.Error(f"a token is a number from 0 to {self.vocabulary - 1}")
        return self.put(np.array(prompt, np.int32))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Continue a text with GPT-2, greedily.")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=32, help="how many to add, at most")
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--int8", action="store_true", help="quantise the weights")
    parser.add_argument("--device", default="cpu", help="one that `rooftile devices` lists")
    args = parser.parse_args(argv)
    try:
        model = GPT2(args.model, int8=args.int8, device=args.device)
        prompt, start = model.tokenizer.encode(args.prompt).ids, time.perf_counter()
        tokens = list(model.generate(prompt, args.tokens))
    except rt.Error as error:
        sys.exit(f"error: {error}")
    seconds = time.perf_counter() - start
    print(model.tokenizer.decode(prompt + tokens))
    print(f"{len(tokens)} tokens in {seconds:.2f} s, with any compiling", file=sys.stderr)


if __name__ == "__main__":
    main()
