"""The real distilgpt2, beside `transformers`."""

import json
from pathlib import Path

import numpy as np
import pytest

import rooftile as rt

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from examples import gpt2  # noqa: E402

PROMPT = "Alan Turing theorized that computers would one day become"
FILES = ("config.json", "tokenizer.json", "model.safetensors")


@pytest.fixture(scope="module")
def model():
    return gpt2.GPT2()


@pytest.fixture
def folder(tmp_path):
    for name in FILES:
        (tmp_path / name).symlink_to(gpt2.read(gpt2.MODEL, name, Path))
    return tmp_path


def overwrite(link, text):
    link.unlink()
    link.write_text(text)


def test_logits_and_greedy_text_match_transformers(model, folder, capsys):
    reference = transformers.AutoModelForCausalLM.from_pretrained(gpt2.MODEL)
    prompt = model.tokenizer.encode(PROMPT).ids
    with torch.no_grad():
        logits = reference(torch.tensor([prompt])).logits[0].numpy()
        (text,) = reference.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False)
    np.testing.assert_allclose(model.logits(prompt), logits, rtol=0, atol=1e-3)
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
