"""The Llama example on tiny random checkpoints, beside `transformers`."""

import copy
import dataclasses
import json
import shutil

import numpy as np
import pytest

import rooftile as rt
from rooftile import ops
from rooftile.bench.llama import model as bench

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.numpy import save_file  # noqa: E402
from tokenizers import Tokenizer, models, pre_tokenizers  # noqa: E402

from examples import llama  # noqa: E402

SIZES = {
    "vocab_size": 50,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "eos_token_id": None,
}
SLOWED = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
SLOWED |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
ALTERNATING = ["sliding_attention", "full_attention"]
FAMILY = {
    "tied": ("llama", {"tie_word_embeddings": True}),
    "llama3": ("llama", {"rope_parameters": SLOWED, "attention_bias": True, "mlp_bias": True}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "alternating": ("mistral", {"sliding_window": 5, "head_dim": 16, "layer_types": ALTERNATING}),
    "qwen2": ("qwen2", {}),
}
PROMPT = [3, 41, 7, 7, 19, 0, 49, 22, 5, 30, 11]


@pytest.fixture(autouse=True)
def first_configs():
    with rt.settings(tune_effort="off"):
        yield


def save(name, folder):
    """In several files of bf16. Gives the same model in f32."""
    kind, options = FAMILY[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
    reference = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for title, tensor in reference.named_parameters():
        tensor.normal_(1 if "norm" in title else 0, 0.15)
    reference.bfloat16().save_pretrained(folder, max_shard_size="50KB")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def expected_logits(reference, tokens):
    return reference(torch.tensor([tokens])).logits[0].detach().numpy()


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    return folder, save("tied", folder)


@pytest.mark.parametrize("name", FAMILY)
def test_logits_agree(name, tmp_path):
    expected = expected_logits(save(name, tmp_path), PROMPT)
    got = llama.Llama(str(tmp_path), "f32").logits(PROMPT).numpy()
    np.testing.assert_allclose(got, expected, atol=1e-4)


def test_they_agree_on_the_simulator(tied):
    got = llama.Llama(str(tied[0]), "f32", "sim").logits(PROMPT[:3]).numpy()
    np.testing.assert_allclose(got, expected_logits(tied[1], PROMPT[:3]), atol=1e-4)


@pytest.mark.parametrize(("weights", "error"), [("bf16", 0.003), ("int4", 0.05)])
def test_narrow_weights_give_what_their_values_do(tied, weights, error):
    """What is left is the rounding of the cache, and of int8 activations."""
    reference = copy.deepcopy(tied[1]).requires_grad_(False)
    for title, tensor in reference.named_parameters():
        if weights == "int4" and tensor.ndim == 2:
            scheme, values = "int8" if "embed" in title else "int4", tensor.numpy().astype(rt.bf16)
            q = ops.quantize(values, scheme, search=scheme == "int4")
            tensor.numpy()[...] = ops.dequantize(dataclasses.replace(q, dtype=rt.f32))
    expected = expected_logits(reference, PROMPT)
    got = llama.Llama(str(tied[0]), weights).logits(PROMPT).numpy()
    assert np.linalg.norm(got - expected) < error * np.linalg.norm(expected)


def test_decoding_from_the_cache_gives_the_likeliest_tokens(tied, monkeypatch):
    monkeypatch.setattr(llama, "STEP", 6)
    model = llama.Llama(str(tied[0]), "f32")
    new = list(model.generate(PROMPT, 12))
    assert new == expected_logits(tied[1], PROMPT + new)[len(PROMPT) - 1 : -1].argmax(1).tolist()
    model.end_tokens = [new[4]]
    assert list(model.generate(PROMPT, 12)) == new[: new.index(new[4])]
    with pytest.raises(rt.Error, match="do not fit a context of 64"):
        next(model.generate(PROMPT, 60))


@pytest.mark.parametrize(
    ("part", "weights", "message"),
    [
        ("self_attn.k_proj", "bf16", "overflows the cache"),
        ("self_attn.v_proj", "bf16", "overflows the cache"),
        ("mlp.down_proj", "f16", "down_proj overflows f16"),
    ],
)
def test_what_f16_cannot_hold_is_refused(tied, tmp_path, part, weights, message):
    reference = copy.deepcopy(tied[1]).requires_grad_(False)
    reference.get_parameter(f"model.layers.1.{part}.weight").mul_(2**20)
    reference.bfloat16().save_pretrained(tmp_path)
    with pytest.raises(rt.Error, match=message):
        next(llama.Llama(str(tmp_path), weights).generate(PROMPT, 1))


def test_the_command_fills_in_the_chat_template(tied, tmp_path, capsys):
    folder = shutil.copytree(tied[0], tmp_path / "chat")
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(50)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{{ bos_token }} w41 {{ messages[0].content }} {{ 'w11' if add_generation_prompt }}"
    config = {"chat_template": template, "bos_token": {"content": "w3"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    message = " ".join(f"w{n}" for n in PROMPT[2:-1])
    llama.main([message, "--model", str(folder), "--weights", "f32", "--tokens", "3"])
    new = tied[1].generate(torch.tensor([PROMPT]), max_new_tokens=3, do_sample=False)[0, -3:]
    assert capsys.readouterr().out.split() == [f"w{n}" for n in new]


def test_the_prompt_is_the_one_that_transformers_makes(tied, tmp_path):
    folder = shutil.copytree(tied[0], tmp_path / "chat")
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(50)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=9)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{{ bos_token }} {{ sep_token }} {{ 'w9' if tools is not none }}"
    named = [{"name": "default", "template": template + " {{ messages[0].content }}"}]
    config = {"chat_template": named, "sep_token": None}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "special_tokens_map.json").write_text(json.dumps({"bos_token": "w48"}))
    message = {"role": "user", "content": "w5 w6 w7 w8"}
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    expected = reference.apply_chat_template([message], return_dict=False)
    assert llama.Checkpoint(str(folder)).chat(message["content"])[1] == expected == [48, 5, 6, 7, 8]


def test_it_reads_the_files_that_transformers_reads(tied, tmp_path):
    folder = shutil.copytree(tied[0], tmp_path / "crowded")
    save_file({"model.norm.weight": np.zeros(64, "f4")}, folder / "model.old.safetensors")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [4, 9]}))
    model = llama.Llama(str(folder), "f32")
    assert model.end_tokens == [4, 9]
    expected = expected_logits(tied[1], PROMPT)
    np.testing.assert_allclose(model.logits(PROMPT).numpy(), expected, atol=1e-4)
    (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(rt.Error, match=r"model\.safetensors"):
        llama.Checkpoint(str(folder))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma"}, "needs model_type = 'gemma'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "needs rope_type = 'yarn'"),
        ({"hidden_act": "gelu"}, "needs hidden_act = 'gelu'"),
        ({"is_causal": False}, "needs is_causal = False"),
        ({"num_key_value_heads": None}, "do not fit num_key_value_heads"),
        ({"num_hidden_layers": 1}, "needs model.layers.1"),
        ({"tie_word_embeddings": False}, "has no 'lm_head.weight'"),
    ],
)
def test_a_feature_that_it_lacks_is_refused_by_name(tied, tmp_path, change, message):
    file = shutil.copytree(tied[0], tmp_path / "other") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(SystemExit, match=message):
        llama.main(["hello", "--model", str(file.parent), "--weights", "f32"])


def test_the_benchmark_finds_its_speed_and_perplexity(tied, monkeypatch):
    monkeypatch.setattr(bench, "_example", lambda: vars(llama))  # whose kernels are compiled
    monkeypatch.setattr(bench, "_text", lambda name: PROMPT)
    monkeypatch.setattr(bench, "share_of_bandwidth", lambda nbytes, seconds: {"read": nbytes})
    decode, prefill = bench._speed("tiny", str(tied[0]), "f32", [])
    assert decode["read"] > sum(x.nbytes for x in tied[1].parameters())
    assert prefill["rooftile"] > 0 and "ratio" not in prefill
    logits = torch.from_numpy(expected_logits(tied[1], PROMPT))
    expected = torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(PROMPT[1:])).exp()
    found = bench._perplexity(bench._model(str(tied[0]), "f32"), PROMPT)
    assert found == pytest.approx(expected.item(), rel=1e-4)
