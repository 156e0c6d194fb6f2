"""Unmodified `transformers` models at their published sizes. Random weights time the same."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers

_CACHED_TOKENS = 128


class ModelCall(NamedTuple):
    """`module(*inputs)` gives a tuple of tensors. If it `trains`, the first is a loss."""

    module: Any
    inputs: tuple[Any, ...]
    trains: bool = False

    def compiled(self, **options: Any) -> Any:
        """`module`, around the compiled model. Dynamo traces nothing within Rooftile's own code."""
        twin = copy.copy(self.module)
        twin._modules = {"model": torch.compile(self.module.model, **options)}
        return twin

    def run(self, function: Callable[..., Any]) -> Any:
        """A result to check."""
        if not self.trains:
            with torch.no_grad():
                return function(*self.inputs)[0]
        self.module.zero_grad()
        function(*self.inputs)[0].backward()
        return next(self.module.parameters()).grad


class _Named(torch.nn.Module):  # type: ignore[misc]
    """Takes and gives plain tensors, as an export needs."""

    def __init__(self, model: Any, *names: str) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        return (self.model(**dict(zip(self.names, inputs, strict=True)))[0],)


class _Decoding(torch.nn.Module):  # type: ignore[misc]
    """One token, after a cache that is put back before each call."""

    def __init__(self, model: Any, cache: Any) -> None:
        super().__init__()
        self.model, self.cache = model, cache

    def forward(self, ids: Any, *cached: Any) -> tuple[Any, ...]:
        for at, layer in enumerate(self.cache.layers):
            layer.keys, layer.values = cached[2 * at : 2 * at + 2]
        return self.model(ids, past_key_values=self.cache).logits, *_tensors_of(self.cache)


def _tensors_of(cache: Any) -> list[Any]:
    return [x for layer in cache.layers for x in (layer.keys, layer.values)]


def _minilm(batch: int, length: int) -> ModelCall:
    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    mask = torch.arange(length) < torch.linspace(length, length // 2, batch)[:, None]
    module = _Named(transformers.BertModel(config), "input_ids", "attention_mask")
    return ModelCall(module.eval(), (torch.randint(30000, (batch, length)), mask.long()))


def _smollm2(decodes: bool) -> ModelCall:
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    ids = torch.randint(49152, (1, _CACHED_TOKENS))
    if not decodes:
        return ModelCall(_Named(model, "input_ids").eval(), (ids,))
    with torch.no_grad():
        cache = model(ids).past_key_values
    return ModelCall(_Decoding(model, cache).eval(), (ids[:, :1].clone(), *_tensors_of(cache)))


def _of_images(model: Any) -> ModelCall:
    return ModelCall(_Named(model, "pixel_values").eval(), (torch.randn(1, 3, 224, 224),))


def _whisper() -> ModelCall:
    encoder = transformers.WhisperModel(transformers.WhisperConfig()).encoder
    return ModelCall(_Named(encoder, "input_features").eval(), (torch.randn(1, 80, 3000),))


def _training() -> ModelCall:
    sizes = {"n_layer": 4, "n_embd": 256, "n_head": 4, "n_positions": 128, "vocab_size": 4096}
    plain = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(**sizes, **plain, bos_token_id=0, eos_token_id=0)
    ids = torch.randint(4096, (8, 128))
    module = _Named(transformers.GPT2LMHeadModel(config), "input_ids", "labels")
    return ModelCall(module, (ids, ids.clone()), trains=True)


_MAKERS: dict[str, Callable[[], ModelCall]] = {
    "MiniLM 1x16": partial(_minilm, 1, 16),
    "MiniLM 16x64": partial(_minilm, 16, 64),
    "SmolLM2 decode": partial(_smollm2, True),
    "SmolLM2 prefill 128": partial(_smollm2, False),
    "ResNet-50": lambda: _of_images(
        transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    ),
    "ViT base": lambda: _of_images(transformers.ViTModel(transformers.ViTConfig())),
    "whisper-tiny encoder": _whisper,
    "GPT training step": _training,
}
NAMES = tuple(_MAKERS)


def model_call(name: str) -> ModelCall:
    torch.manual_seed(0)
    return _MAKERS[name]()
