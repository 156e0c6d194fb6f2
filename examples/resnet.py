"""ResNet-50, with all of its arithmetic in Rooftile. Pillow only opens and resizes the image.

    pip install '.[examples]'
    python examples/resnet.py cat.jpg

The first run compiles a few kernels, and later runs find them in the store.
Images and weights keep their channels last in memory, as Pillow's pixels do.
"""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import rooftile as rt
from rooftile import ops

MODEL = "microsoft/resnet-50"
# What this file takes for granted. Where a config leaves one out, these are the defaults too.
ARCHITECTURE = {
    "model_type": "resnet",
    "layer_type": "bottleneck",
    "hidden_act": "relu",
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
}
NORM_PARTS = ("weight", "bias", "running_mean", "running_var")


@rt.kernel
def fold_norm(weight: rt.Tensor, norm, folded: rt.Tensor, bias: rt.Tensor):
    """A batch norm after a convolution only scales each filter, and shifts its result."""
    out, row, col, channel = rt.position()
    gain, shift, mean, variance = [part[out] for part in norm]
    scale = gain / rt.sqrt(variance + 1e-5)
    folded[out, row, col, channel] = weight[out, channel, row, col] * scale
    if row == col == channel == 0:
        bias[out] = shift - mean * scale


@rt.kernel
def normalise(pixels: rt.Tensor, mean: rt.Tensor, deviation: rt.Tensor, out: rt.Tensor):
    row, col, channel = rt.position()
    level = rt.f32(pixels[row, col, channel]) / 255
    out[row, col, channel] = (level - mean[channel]) / deviation[channel]


@rt.kernel
def relu(x: rt.Tensor, residual: rt.Tensor):
    at = rt.position()
    x[at] = max(x[at] if residual is None else x[at] + residual[at], 0)


@rt.kernel
def max_pool(x: rt.Tensor, out: rt.Tensor):
    """Over 3 by 3 pixels, with a stride of 2 and a padding of 1."""
    row, col, channel = rt.position()
    best = -math.inf
    for i in range(max(2 * row - 1, 0), min(2 * row + 2, x.shape[0])):
        for j in range(max(2 * col - 1, 0), min(2 * col + 2, x.shape[1])):
            best = max(best, x[i, j, channel])
    out[row, col, channel] = best


def read(model: str, name: str, parse=lambda path: dict(json.loads(Path(path).read_bytes()))):
    """One file of a model, from a folder or else from the Hugging Face hub."""
    try:
        return parse(Path(model, name) if Path(model).is_dir() else hf_hub_download(model, name))
    except Exception as error:  # the hub's and the parsers' errors have no other base in common
        raise rt.Error(
            f"cannot read {name} of {model!r}: {error}\nGive a model's name on the hub, or a "
            "folder that holds config.json, preprocessor_config.json and model.safetensors."
        ) from None


class Layer:
    """A convolution and its batch norm, from [row, col, channel] to the same."""

    def __init__(self, weights: dict[str, np.ndarray], name: str, stride: int = 1):
        weight = rt.asarray(weights[f"{name}.convolution.weight"])
        norm = tuple(rt.asarray(weights[f"{name}.normalization.{part}"]) for part in NORM_PARTS)
        outputs, channels, rows, cols = weight.shape
        folded, self.bias = (
            rt.empty((outputs, rows, cols, channels), rt.f32),
            rt.empty(outputs, rt.f32),
        )
        fold_norm.over(folded.shape)(weight, norm, folded, self.bias)
        self.weight, self.stride, self.padding = folded.transpose(0, 3, 1, 2), stride, rows // 2

    def __call__(self, x: rt.Array) -> rt.Array:
        x = x.transpose(2, 0, 1)
        x = ops.conv(x, self.weight, self.bias, stride=self.stride, padding=self.padding)
        return x.transpose(1, 2, 0)


def activated(x: rt.Array, residual: rt.Array | None = None) -> rt.Array:
    relu.over(x.shape)(x, residual)
    return x


class Block:
    def __init__(self, weights: dict[str, np.ndarray], name: str, stride: int):
        self.narrow, self.mix, self.widen = (
            Layer(weights, f"{name}.layer.{i}", stride if i == 1 else 1) for i in range(3)
        )
        projects = f"{name}.shortcut.convolution.weight" in weights
        self.shortcut = Layer(weights, f"{name}.shortcut", stride) if projects else lambda x: x

    def __call__(self, x: rt.Array) -> rt.Array:
        inner = activated(self.mix(activated(self.narrow(x))))
        return activated(self.widen(inner), self.shortcut(x))


class ResNet:
    def __init__(self, model: str = MODEL):
        config, images = read(model, "config.json"), read(model, "preprocessor_config.json")
        for name, expected in ARCHITECTURE.items():
            if config.get(name, expected) != expected:
                raise rt.Error(f"{model!r} has {name} = {config[name]!r}, not {expected!r}")
        weights = read(model, "model.safetensors", load_file)
        try:
            self.labels = config["id2label"]
            size = images["size"]
            self.size = size["shortest_edge"] if isinstance(size, dict) else size
            self.resized = int(self.size / images["crop_pct"])
            self.levels = [rt.asarray(np.float32(images[f"image_{n}"])) for n in ("mean", "std")]
            self.stem = Layer(weights, "resnet.embedder.embedder", stride=2)
            self.blocks = [
                Block(
                    weights,
                    f"resnet.encoder.stages.{stage}.layers.{i}",
                    2 if stage and not i else 1,
                )
                for stage, depth in enumerate(config["depths"])
                for i in range(depth)
            ]
            self.head = [rt.asarray(weights[f"classifier.1.{n}"]) for n in ("weight", "bias")]
        except KeyError as error:
            raise rt.Error(f"{model!r} is not a whole ResNet: it has no {error}") from None

    def pixels(self, image: Image.Image) -> rt.Array:
        """The middle of the image, at the size that the model was trained on."""
        width, height = (self.resized * n // min(image.size) for n in image.size)
        left, top = (width - self.size) // 2, (height - self.size) // 2
        image = image.convert("RGB").resize((width, height), Image.Resampling.BICUBIC)
        middle = np.array(image.crop((left, top, left + self.size, top + self.size)))
        return rt.asarray(middle)

    def logits(self, image: Image.Image) -> rt.Array:
        return self.network(self.pixels(image))

    @rt.graph
    def network(self, pixels: rt.Array) -> rt.Array:
        """All of its launches are recorded once, and then replayed by one native call."""
        levels = rt.empty(pixels.shape, rt.f32)
        normalise.over(levels.shape)(pixels, *self.levels, levels)
        wide = activated(self.stem(levels))
        x = rt.empty((*[rt.cdiv(n, 2) for n in wide.shape[:2]], wide.shape[2]), rt.f32)
        max_pool.over(x.shape)(wide, x)
        for block in self.blocks:
            x = block(x)
        return ops.matmul(ops.mean(x, axis=(0, 1)), self.head[0].T, bias=self.head[1])

    def classify(self, image: Image.Image, count: int = 5) -> list[tuple[str, float]]:
        """The likeliest labels, each with its probability."""
        shares, indices = ops.topk(ops.softmax(self.logits(image)), min(count, len(self.labels)))
        labels = [self.labels[str(i)] for i in indices.numpy()]
        return list(zip(labels, shares.numpy().tolist(), strict=True))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Say what an image shows, with ResNet-50.")
    parser.add_argument("image", help="a file that Pillow opens")
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    args = parser.parse_args(argv)
    try:
        with Image.open(args.image) as opened:
            image = ImageOps.exif_transpose(opened)
        guesses = ResNet(args.model).classify(image)
    except (OSError, rt.Error) as error:
        sys.exit(f"error: {error}")
    for label, share in guesses:
        print(f"{share:6.1%}  {label}")


if __name__ == "__main__":
    main()
