"""A Llama-family language model, with all of its arithmetic in Rooftile.

    pip install '.[examples]'
    python examples/llama.py "Why is the sky blue?" --weights int4 [--model FOLDER]

Each new token reads every weight once, so narrower weights give more tokens a second.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import huggingface_hub
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment
from safetensors import safe_open
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import rooftile as rt
from rooftile import ops

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = {"f32": rt.f32, "f16": rt.f16, "bf16": rt.bf16, "int8": None, "int4": None}
# The features that this file has. Where a config leaves one out, it means the first.
FEATURES = {
    "model_type": ("llama", "mistral", "qwen2"),
    "hidden_act": ("silu",),
    "rope_type": ("default", "linear", "llama3"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "use_sliding_window": (False,),
    "is_causal": (True,),
    "quantization_config": (None,),
}
TEMPLATES = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
TEMPLATES.add_extension("jinja2.ext.loopcontrols")
STEP = 512  # tokens of a prompt that go through the model together


@rt.kernel
def embed(tokens: rt.Tensor, table, x: rt.Tensor):
    row, col = rt.position()
    x[row, col] = table[col, tokens[row]]


@rt.function
def cached_as(dtype, value):
    assert not rt.isinf(dtype(value)), f"{value} overflows the cache. Use f32 weights"
    return value


@rt.kernel
def rotate(qkv: rt.Tensor, speeds: rt.Tensor, start, keys: rt.Tensor, values: rt.Tensor):
    """Turns a token's queries and keys by its place, and adds its keys and values to the cache."""
    row, i = rt.position()
    place, half, shared = start + row, len(speeds), len(keys)
    cos, sin = rt.cos(speeds[i] * place), rt.sin(speeds[i] * place)
    heads = qkv.shape[1] - 2 * shared
    for head in range(heads + shared):
        low, high = qkv[row, head, i], qkv[row, head, half + i]
        turned = low * cos - high * sin, high * cos + low * sin
        if head < heads:
            qkv[row, head, i], qkv[row, head, half + i] = turned
        else:
            for at, key in zip((i, half + i), turned, strict=True):
                slot = head - heads, place, at
                keys[slot] = cached_as(keys.dtype, key)
                values[slot] = cached_as(values.dtype, qkv[row, head + shared, at])


@rt.kernel
def swiglu(gate: rt.Tensor, up: rt.Tensor, out: rt.Tensor):
    at = rt.position()
    out[at] = gate[at] / (1 + rt.exp(-gate[at])) * up[at]


@rt.kernel
def add_to(total: rt.Tensor, term: rt.Tensor):
    total[rt.position()] += term[rt.position()]


def rotation_speeds(config: dict, width: int) -> np.ndarray:
    """Radians for each token, of each pair of a head's features. Long contexts slow them down."""
    speeds = config.get("rope_theta", 10000.0) ** -(np.arange(0, width, 2) / width)
    kept = 1.0 if config["rope_type"] == "default" else 0.0
    if config["rope_type"] == "llama3":
        turns = config["original_max_position_embeddings"] * speeds / (2 * np.pi)
        kept = np.interp(turns, (config["low_freq_factor"], config["high_freq_factor"]), (0, 1))
    return np.float32(speeds * (kept + (1 - kept) / config.get("factor", 1)))


class Checkpoint:
    """A folder, or a model on the Hugging Face hub. Tensors are read one at a time."""

    def __init__(self, model: str):
        self.folder, wanted = Path(model), ["*.json", "*.jinja", "model*.safetensors"]
        try:
            if not self.folder.is_dir():
                self.folder = Path(huggingface_hub.snapshot_download(model, allow_patterns=wanted))
            config = json.loads(self.text("config.json"))
            rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
            self.config = {**config, "rope_type": rope.get("type", "default"), **rope}
            ends = (config | self.settings("generation_config.json")).get("eos_token_id")
            self.end_tokens = np.ravel(ends).tolist()
            files = [self.folder / "model.safetensors"]
            if not files[0].exists() and (index := self.settings("model.safetensors.index.json")):
                files = sorted({self.folder / name for name in index["weight_map"].values()})
            self.unread = {name: file for file in files for name in safe_open(file, "np").keys()}
        except Exception as error:  # these libraries have no common class of errors
            raise rt.Error(f"cannot read the model {model!r}: {error}") from None
        for feature, known in FEATURES.items():
            if (value := self.config.get(feature, known[0])) not in known:
                raise rt.Error(f"{model!r} needs {feature} = {value!r}, which this example lacks")

    def text(self, name: str) -> str:
        return (self.folder / name).read_text("utf-8")

    def settings(self, name: str) -> dict:
        """Those that are set, in a file that may be missing."""
        found = json.loads(self.text(name)) if (self.folder / name).exists() else {}
        return {key: value for key, value in found.items() if value is not None}

    def take(self, *names: str) -> np.ndarray:
        """These tensors, one under another."""
        parts = [safe_open(self.unread.pop(name), "np").get_tensor(name) for name in names]
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    def chat(self, message: str) -> tuple[Tokenizer, list[int]]:
        """The tokens that ask for an answer. A model with no chat template continues the text."""
        try:
            tokenizer = Tokenizer.from_str(self.text("tokenizer.json"))
            tokenizer.no_truncation()  # which the file may have kept from training
            tokenizer.no_padding()
            names = self.settings("special_tokens_map.json")
            names |= self.settings("tokenizer_config.json") | {"tools": None, "documents": None}
            apart = (self.folder / "chat_template.jinja").exists()
            template = self.text("chat_template.jinja") if apart else names.get("chat_template")
            if isinstance(template, list):
                template = {one["name"]: one["template"] for one in template}["default"]
            names = {k: v.get("content") if isinstance(v, dict) else v for k, v in names.items()}
            names |= {"add_generation_prompt": True, "strftime_now": time.strftime}
            names["messages"] = [{"role": "user", "content": message}]
            text = TEMPLATES.from_string(template).render(names) if template else message
            return tokenizer, tokenizer.encode(text, add_special_tokens=not template).ids
        except Exception as error:
            raise rt.Error(f"cannot use the tokenizer in {self.folder}: {error}") from None


class Llama:
    def __init__(self, model=MODEL, weights="bf16", device="cpu", context=4096):
        self.device, self.checkpoint = rt.device(device), Checkpoint(model)
        self.activations = None if FORMATS[weights] else "int8"
        config, take, unread = self.checkpoint.config, self.checkpoint.take, self.checkpoint.unread

        def vector(*names):
            return rt.asarray(take(*names).astype(np.float32), self.device)

        def linear(*names, kind=weights):
            """Several layers that read the same input are one matrix."""
            rows, biases = take(*[f"{n}.weight" for n in names]), [f"{n}.bias" for n in names]
            if kind == "f16" and float(ops.max(abs(rows))) > 65504:
                raise rt.Error(f"{names[0]} overflows f16. Use bf16 weights")
            rows = rt.asarray(rows.astype(FORMATS[kind] or rows.dtype, copy=False), self.device)
            rows = rows if FORMATS[kind] else ops.quantize(rows, kind, search=kind == "int4")
            return ops.pack(rows.T), vector(*biases) if biases[0] in unread else None

        try:
            words = weights.replace("int4", "int8")  # the scores lose the most from rounding
            self.table = self.head = linear("model.embed_tokens", kind=words)
            if "lm_head.weight" in unread or not config.get("tie_word_embeddings"):
                self.head = linear("lm_head", kind=words)
            self.layers = [
                (
                    vector(f"{layer}.input_layernorm.weight"),
                    linear(*[f"{layer}.self_attn.{part}_proj" for part in "qkv"]),
                    linear(f"{layer}.self_attn.o_proj"),
                    vector(f"{layer}.post_attention_layernorm.weight"),
                    linear(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"),
                    linear(f"{layer}.mlp.down_proj"),
                )
                for layer in (f"model.layers.{n}" for n in range(config["num_hidden_layers"]))
            ]
            self.final_norm, self.heads = vector("model.norm.weight"), config["num_attention_heads"]
            self.width, self.vocabulary = self.table[0].shape
            self.features = config.get("head_dim") or self.width // self.heads
            self.speeds = rt.asarray(rotation_speeds(config, self.features), self.device)
        except KeyError as error:
            raise rt.Error(f"{model!r} is not a whole Llama: it has no {error}") from None
        if extra := [name for name in unread if "rotary_emb" not in name]:
            raise rt.Error(f"{model!r} needs {extra[0]}, which this example lacks")
        self.eps = config.get("rms_norm_eps", 1e-6)
        self.end_tokens = self.checkpoint.end_tokens
        slides = config.get("model_type") == "mistral"
        window = config.get("sliding_window", 4096) if slides else None
        kinds = config.get("layer_types") or ["sliding_attention"] * len(self.layers)
        self.windows = [window if kind == "sliding_attention" else None for kind in kinds]
        self.context = max(0, min(context, config.get("max_position_embeddings", context)))
        shape = config.get("num_key_value_heads") or self.heads, self.context, self.features
        if self.layers[0][1][0].shape[1] != (self.heads + 2 * shape[0]) * self.features:
            raise rt.Error(f"the weights of {model!r} do not fit num_key_value_heads and head_dim")
        cached = rt.f32 if weights == "f32" else rt.f16
        self.cache = [[rt.empty(shape, cached, self.device) for _ in "kv"] for _ in self.layers]

    def multiply(self, x, linear):
        return ops.matmul(x, linear[0], bias=linear[1], activations=self.activations)

    def states(self, tokens, start: int):
        """The last layer's state of each token, after the `start` tokens that the cache holds."""
        rows, end = len(tokens), start + len(tokens)
        x = rt.empty((rows, self.width), rt.f32, self.device)
        mixed = rt.empty((rows, self.heads, self.features), rt.f32, self.device)
        embed.over(x.shape)(tokens, self.table[0], x)
        for layer, (keys, values), window in zip(
            self.layers, self.cache, self.windows, strict=True
        ):
            attention_norm, to_qkv, from_heads, mlp_norm, widen, narrow = layer
            qkv = self.multiply(ops.rms_norm(x, attention_norm, self.eps), to_qkv)
            qkv = qkv.reshape(rows, -1, self.features)
            rotate.over((rows, self.features // 2))(qkv, self.speeds, start, keys, values)
            q, k, v = qkv[:, : self.heads].transpose(1, 0, 2), keys[:, :end], values[:, :end]
            ops.attention(q, k, v, causal="end", window=window, out=mixed.transpose(1, 0, 2))
            add_to.over(x.shape)(x, self.multiply(mixed.reshape(rows, -1), from_heads))
            both = self.multiply(ops.rms_norm(x, mlp_norm, self.eps), widen).reshape(rows, 2, -1)
            gated = rt.empty((rows, both.shape[2]), rt.f32, self.device)
            swiglu.over(gated.shape)(both[:, 0], both[:, 1], gated)
            add_to.over(x.shape)(x, self.multiply(gated, narrow))
        return x

    def scores(self, states):
        return self.multiply(ops.rms_norm(states, self.final_norm, self.eps), self.head)

    @rt.graph
    def next_token(self, tokens, start: int):
        """All of a step's launches are recorded once, and then replayed by one native call."""
        return ops.argmax(self.scores(self.states(tokens, start)[-1:]), axis=1)

    def logits(self, prompt: list[int]):
        """For each token of the prompt, the scores of every token that could follow it."""
        return self.scores(self.states(self._checked(prompt, 0), 0))

    def generate(self, prompt: list[int], count: int):
        """The likeliest next token, `count` times or until the text ends."""
        tokens, start = self._checked(prompt, count), 0
        while len(tokens) > STEP:
            self.next_token(tokens[:STEP], start)
            tokens, start = tokens[STEP:], start + STEP
        for _ in range(count):
            tokens, start = self.next_token(tokens, start), start + len(tokens)
            if (token := int(tokens[0])) in self.end_tokens:
                return
            yield token

    def _checked(self, prompt: list[int], count: int):
        if len(prompt) == 0 or not 0 <= min(prompt) <= max(prompt) < self.vocabulary:
            raise rt.Error(f"a prompt needs tokens, each from 0 to {self.vocabulary - 1}")
        if not 0 <= count <= self.context - len(prompt):
            raise rt.Error(f"{len(prompt)} + {count} tokens do not fit a context of {self.context}")
        wide = rt.i64 in self.device.properties.dtypes  # as `argmax` gives them
        return rt.asarray(np.array(prompt, np.int64 if wide else np.int32), self.device)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Ask a Llama, which answers greedily.")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=256, help="how many to add, at most")
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--weights", default="bf16", choices=FORMATS)
    parser.add_argument("--context", type=int, default=4096, help="tokens that the cache holds")
    parser.add_argument("--device", default="cpu", help="one that `rooftile devices` lists")
    args = parser.parse_args(argv)
    try:
        model = Llama(args.model, args.weights, args.device, args.context)
        tokenizer, prompt = model.checkpoint.chat(args.prompt)
        stream, times = DecodeStream(skip_special_tokens=True), [time.perf_counter()]
        for token in model.generate(prompt, args.tokens):
            print(stream.step(tokenizer, token) or "", end="", flush=True)
            times.append(time.perf_counter())
    except rt.Error as error:
        sys.exit(f"error: {error}")
    print(flush=True)
    if len(gaps := np.diff(times)) > 1:
        rate = 1 / np.median(gaps[1:])
        print(f"first token in {gaps[0]:.2f} s, then {rate:.0f} a second", file=sys.stderr)


if __name__ == "__main__":
    main()
