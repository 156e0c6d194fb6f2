"""The real ResNet-50, beside `transformers`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rooftile as rt

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from PIL import Image, ImageDraw  # noqa: E402

from examples import resnet  # noqa: E402


@pytest.fixture
def folder(tmp_path):
    for name in ("config.json", "preprocessor_config.json"):
        shutil.copyfile(resnet.read(resnet.MODEL, name, Path), tmp_path / name)
    name = "model.safetensors"
    (tmp_path / name).symlink_to(resnet.read(resnet.MODEL, name, Path))
    return tmp_path


@pytest.fixture
def picture(tmp_path):
    """A target, on a noisy ground that is wider than it is tall."""
    image = Image.fromarray(np.random.default_rng(0).integers(90, 160, (301, 403, 3), np.uint8))
    for ring, radius in enumerate(range(120, 0, -20)):
        ImageDraw.Draw(image).circle((200, 150), radius, ("red", "white")[ring % 2])
    image.save(path := tmp_path / "picture.png")
    return path


def test_logits_and_labels_match_transformers(picture, folder, capsys):
    image = Image.open(picture).convert("RGB")
    processor = transformers.ConvNextImageProcessorPil.from_pretrained(resnet.MODEL)
    reference = transformers.AutoModelForImageClassification.from_pretrained(resnet.MODEL)
    with torch.no_grad():
        (logits,) = reference(**processor(image, return_tensors="pt")).logits
    with rt.settings(tune_effort="off"):
        np.testing.assert_allclose(resnet.ResNet().logits(image).numpy(), logits, rtol=0, atol=1e-3)
        resnet.main([str(picture), "--model", str(folder)])
    printed = [line.split("%  ") for line in capsys.readouterr().out.splitlines()]
    shares, indices = logits.softmax(0).topk(5)
    assert [label for _, label in printed] == [reference.config.id2label[int(i)] for i in indices]
    assert [float(share) for share, _ in printed] == pytest.approx(100 * shares.numpy(), abs=0.06)


def test_a_file_that_is_no_image_or_no_model_is_named(picture, folder):
    with pytest.raises(SystemExit, match=r"error: cannot identify image file .*config\.json"):
        resnet.main([str(folder / "config.json")])
    (folder / "model.safetensors").unlink()
    with pytest.raises(SystemExit, match=r"error: cannot read model\.safetensors"):
        resnet.main([str(picture), "--model", str(folder)])


@pytest.mark.parametrize(
    ("change", "message"),
    [({"layer_type": "basic"}, "layer_type = 'basic'"), ({"depths": [4]}, "no .*layers.3.layer")],
)
def test_another_architecture_is_refused(folder, change, message):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(rt.Error, match=message):
        resnet.ResNet(str(folder))
