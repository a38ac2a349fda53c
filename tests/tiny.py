"""A narrow random VGG16 and made-up photos, so that tests take the real path quickly."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from roicli.model.backbones.vgg16 import CONVS
from roicli.model.spec import Pooling, Preprocessing, RpnSettings, Spec
from roicli.model.weights import Factor, Weights

CLASSES = ("__background__", "cat", "dog")
ANCHORS = ((-8, -8, 24, 24), (-24, -8, 40, 24), (-24, -24, 40, 40))


def random_layers(channels=8, hidden=32, classes=3, anchors=3, seed=0):
    """Name to (weight, bias), scaled so that values neither die out nor grow."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {name: (channels, channels if index else 3, 3, 3) for index, name in enumerate(CONVS)}
    shapes |= {
        "rpn_conv": (channels, channels, 3, 3),
        "rpn_score": (anchors, channels, 1, 1),
        "rpn_delta": (4 * anchors, channels, 1, 1),
        "fc6": (hidden, channels * 49),
        "fc7": (hidden, hidden),
        "cls_score": (classes, hidden),
        "bbox_pred": (4 * classes, hidden),
    }
    layers = {}
    for name, shape in shapes.items():
        weight = torch.randn(shape, generator=generator)
        weight -= weight.flatten(1).mean(1).view(-1, *[1] * (len(shape) - 1))
        gain = {"rpn_delta": 0.1, "bbox_pred": 0.5, "cls_score": 0.7}.get(name, 1.5)
        layers[name] = (
            weight * gain / weight[0].numel() ** 0.5,
            torch.rand(shape[0], generator=generator) * 0.05,
        )
    return layers


def tiny_weights(channels=8, hidden=32):
    spec = Spec(
        CLASSES,
        preprocessing=Preprocessing(short_side=96, long_side_cap=160),
        pooling=Pooling(),
        rpn=RpnSettings(ANCHORS, after_nms=20),
        refine=True,
    )
    return Weights(
        spec, {name: (Factor(*pair),) for name, pair in random_layers(channels, hidden).items()}
    )


def colour_passing(**more):
    """A backbone that only passes colours on."""
    passing = {
        name: (Factor(torch.nn.init.dirac_(torch.empty(8, 8, 3, 3)), torch.zeros(8)),)
        for name in CONVS
    }
    passing["conv1_1"] = (Factor(passing["conv1_1"][0].weight[:, :3], torch.zeros(8)),)
    return tiny_weights(**more).with_layers(passing)


def picture(width=120, height=90, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def photo(name, width=120, height=90, seed=0, **options):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    picture(width, height, seed).save(path, **options)
    return path


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def voc_xml(objects, width=120, height=90):
    """`objects` are (name, xmin, ymin, xmax, ymax), with `difficult` as an optional sixth."""
    items = "".join(
        f"<object><name>{name}</name><difficult>{int(any(hard))}</difficult><bndbox><xmin>{x1}</xmin>"
        f"<ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
        for name, x1, y1, x2, y2, *hard in objects
    )
    size = f"<size><width>{width}</width><height>{height}</height></size>"
    return f"<annotation>{size}{items}</annotation>"


def shapes_dataset(root, train=12, val=4):
    """Red and blue rectangles on grey noise, in VOC's layout. Returns each image's objects."""
    rng, labels = np.random.default_rng(0), {}
    for index in range(train + val):
        pixels, objects = rng.integers(100, 150, (96, 128, 3), np.uint8), []
        for side, name in enumerate(rng.permutation(["red", "blue"]).tolist()):
            x, y = int(rng.integers(2, 20)) + 64 * side, int(rng.integers(2, 40))
            width, height = rng.integers(30, 43, 2).tolist()
            pixels[y : y + height, x : x + width] = (
                (230, 20, 20) if name == "red" else (20, 20, 230)
            )
            objects.append((name, x, y, x + width, y + height))
        labels[f"{index:03d}"] = objects
        write(
            f"{root}/Annotations/{index:03d}.xml",
            voc_xml([(n, x + 1, y + 1, *end) for n, x, y, *end in objects], 128, 96),
        )
        Path(root, "JPEGImages").mkdir(exist_ok=True)
        Image.fromarray(pixels).save(f"{root}/JPEGImages/{index:03d}.png")
    write(f"{root}/ImageSets/Main/train.txt", "\n".join(list(labels)[:train]))
    write(f"{root}/ImageSets/Main/val.txt", "\n".join(list(labels)[train:]))
    return labels
