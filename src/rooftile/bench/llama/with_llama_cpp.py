"""The same checkpoint in llama.cpp, through the `llama_cpp` and `gguf` packages."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np

import rooftile as rt
from rooftile.errors import Error

FORMATS = {"f32": "ALL_F32", "f16": "MOSTLY_F16", "int8": "MOSTLY_Q8_0", "int4": "MOSTLY_Q4_0"}
CONTEXT = 512


def write_gguf(checkpoint: Any, path: Path) -> None:
    """In f32, and with no tokenizer."""
    config, writer = checkpoint.config, gguf.GGUFWriter(path, "llama")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name in list(checkpoint.unread):
        tensor = checkpoint.take(name).astype(np.float32)
        if count := heads.get(name.split(".")[-2]):  # it turns neighbours, not a head's halves
            tensor = (
                tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
            )
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def converted(source: Path, weights: str) -> Path:
    """By llama.cpp's own quantiser, which keeps the table of words at 6 or 8 bits in Q4_0."""
    target = source.with_name(f"{weights}.gguf")
    if not target.exists():
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_{FORMATS[weights]}")
        llama_cpp._logger.set_verbose(False)
        if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
            raise Error(f"llama.cpp could not convert the model to {FORMATS[weights]}")
    return target


class LlamaCpp:
    """With the methods of the example's model."""

    def __init__(self, path: Path, *, flash_attention: bool = False, all_logits: bool = False):
        threads = rt.device("cpu").properties.cores
        self.model = llama_cpp.Llama(
            str(path),
            n_ctx=CONTEXT,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash_attention,
            logits_all=all_logits,
            verbose=False,
        )

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        self.model.reset()
        for _ in range(count):
            self.model.eval(prompt)
            scores = llama_cpp.llama_get_logits_ith(self.model.ctx, -1)
            prompt = [int(np.ctypeslib.as_array(scores, (self.model.n_vocab(),)).argmax())]
            yield prompt[0]

    def logits(self, prompt: Sequence[int]) -> Any:
        self.model.reset()
        self.model.eval(prompt)
        return self.model.scores[: len(prompt)]
