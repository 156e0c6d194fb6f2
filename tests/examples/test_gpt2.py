"""The real distilgpt2, beside `transformers`."""

import json
from pathlib import Path

import numpy as np
import pytest

import rooftile as rt
from tests.devices import DEVICES

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from examples import gpt2  # noqa: E402

PROMPT = "Alan Turing theorized that computers would one day become"
TEXT = (
    "A roofline model shows how fast a program can run on a machine. The speed is limited either "
    "by the rate at which the processor does arithmetic, or by the rate at which memory delivers "
    "data. A program that does little work for each byte that it reads is bound by memory, and no "
    "amount of clever arithmetic will make it faster."
)
FILES = ("config.json", "tokenizer.json", "model.safetensors")


@pytest.fixture(autouse=True)
def first_configs():
    with rt.settings(tune_effort="off"):
        yield


@pytest.fixture(scope="module")
def model():
    return gpt2.GPT2()


@pytest.fixture(scope="module")
def reference():
    return transformers.AutoModelForCausalLM.from_pretrained(gpt2.MODEL).requires_grad_(False)


@pytest.fixture
def folder(tmp_path):
    for name in FILES:
        (tmp_path / name).symlink_to(gpt2.read(gpt2.MODEL, name, Path))
    return tmp_path


def overwrite(link, text):
    link.unlink()
    link.write_text(text)


def greedy(reference, prompt, count):
    return reference.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0]


def perplexity(logits, tokens):
    return torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(tokens[1:])).exp().item()


def test_int8_weights_keep_the_perplexity(reference):
    model = gpt2.GPT2(int8=True)
    tokens = model.tokenizer.encode(TEXT).ids
    exact = perplexity(reference(torch.tensor([tokens])).logits[0], tokens)
    logits = model.logits(tokens).numpy()
    assert perplexity(torch.from_numpy(logits), tokens) == pytest.approx(exact, rel=0.02)
    first, second = model.generate(tokens, 2)
    again = model.logits([*tokens, first]).numpy()
    assert (first, second) == (logits[-1].argmax(), again[-1].argmax())


@pytest.mark.parametrize("device", [name for name in DEVICES if name not in ("cpu", "sim")])
@pytest.mark.long("wgpu")
def test_a_gpu_gives_the_same_text(reference, device):
    model = gpt2.GPT2(device=device)
    prompt = model.tokenizer.encode("The capital of France").ids
    exact = reference(torch.tensor([prompt])).logits[0].numpy()
    np.testing.assert_allclose(model.logits(prompt).numpy(), exact, rtol=0, atol=1e-3)
    assert prompt + list(model.generate(prompt, 3)) == greedy(reference, prompt, 3).tolist()


def test_logits_and_greedy_text_match_transformers(model, reference, folder, capsys):
    prompt = model.tokenizer.encode(PROMPT).ids
    logits, text = reference(torch.tensor([prompt])).logits[0], greedy(reference, prompt, 32)
    np.testing.assert_allclose(model.logits(prompt), logits.numpy(), rtol=0, atol=1e-3)
    tokens = list(model.generate(prompt, 32))
    assert len(tokens) == 32 and prompt + tokens == text.tolist()

    gpt2.main([PROMPT, "--model", str(folder)])
    assert capsys.readouterr().out == model.tokenizer.decode(text.tolist()) + "\n"


@pytest.mark.parametrize(
    ("length", "count", "message"),
    [
        (1000, 25, "1000 tokens and 25 new ones.*context of 1024"),
        (0, 1, "empty"),
        (1, -1, "negative"),
    ],
)
def test_a_request_that_does_not_fit_is_refused(model, length, count, message):
    with pytest.raises(rt.Error, match=message):
        list(model.generate([13] * length, count))


def test_an_unknown_token_is_refused(model):
    with pytest.raises(rt.Error, match="0 to 50256"):
        model.logits([50257])


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_or_missing_file_is_named(folder, name):
    overwrite(folder / name, "not what it should be")
    with pytest.raises(rt.Error, match=f"cannot read {name}"):
        gpt2.GPT2(str(folder))
    (folder / name).unlink()
    with pytest.raises(SystemExit, match=f"error: cannot read {name}"):
        gpt2.main([PROMPT, "--model", str(folder)])


@pytest.mark.parametrize(
    ("change", "message"),
    [({"model_type": "bert"}, "model_type = 'bert'"), ({"n_layer": 7}, "no 'h.6.ln_1.weight'")],
)
def test_another_architecture_is_refused(folder, change, message):
    config = json.loads((folder / "config.json").read_text())
    overwrite(folder / "config.json", json.dumps(config | change))
    with pytest.raises(rt.Error, match=message):
        gpt2.GPT2(str(folder))
