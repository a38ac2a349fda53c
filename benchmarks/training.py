"""Training speed: `roicli train` at its defaults, and the same recipe in plain torchvision."""

import json
import subprocess
import time
from pathlib import Path

from benchmarks.measure import ROICLI
from benchmarks.work import HEIGHT, WIDTH, make_boxes, make_photos

_OBJECTS, _CLASSES, _EPOCHS = 3, 20, 3
_PEER_STEPS, _BATCH = 5, 2


def make_dataset(folder: Path, count: int) -> Path:
    """Photos with boxes at random, since a step takes as long whatever there is to learn."""
    photos, boxes = make_photos(folder, [(WIDTH, HEIGHT)] * count), make_boxes(count * _OBJECTS)
    labels = {
        "images": [
            {"id": index, "file_name": photo.name, "width": WIDTH, "height": HEIGHT}
            for index, photo in enumerate(photos)
        ],
        "categories": [{"id": index, "name": f"class {index}"} for index in range(_CLASSES)],
        "annotations": [
            {
                "id": index,
                "image_id": index // _OBJECTS,
                "category_id": index % _CLASSES,
                "bbox": [left, top, right - left, bottom - top],
            }
            for index, (left, top, right, bottom) in enumerate(boxes.tolist())
        ],
    }
    (path := folder / "labels.json").write_text(json.dumps(labels))
    return path


def in_roicli(labels: Path, count: int, device: str) -> float:
    """Images a second after the first epoch, with reading, augmenting and checkpoints."""
    command = [*ROICLI, "train", labels, "-o", labels.with_name("trained"), "--device", device]
    command += ["--epochs", str(_EPOCHS), "--tune-from", "conv4_1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        ends = [time.perf_counter() for line in process.stderr or () if line.startswith("epoch")]
    if process.returncode:
        raise RuntimeError("roicli train failed")
    return count * (_EPOCHS - 1) / (ends[-1] - ends[0])


def in_torchvision(labels: Path) -> dict[str, float]:
    """Images a second for the classic model, on roicli's views as ready tensors.

    The same layers learn, from as many anchors and regions, by fused AdamW. Each view goes through
    alone, so none is padded, and the timed ones have been seen before, so their kernels are built.
    """
    import torch
    from torchvision.models import vgg16
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
    from torchvision.models.detection.rpn import AnchorGenerator

    from roicli.model.backbones.vgg16 import FEATURE_INDICES
    from roicli.model.spec import Spec
    from roicli.reading.datasets.load import load_dataset
    from roicli.speed.hardware import fastest_training_float
    from roicli.training.views import MILD, make_view

    examples = load_dataset(labels, None, ()).examples[: _PEER_STEPS * _BATCH]
    views = [make_view(example, Spec(), MILD, seed) for seed, example in enumerate(examples)]
    backbone = vgg16().features[:-1].requires_grad_(False)
    backbone[FEATURE_INDICES["conv4_1"] :].requires_grad_(True)
    backbone.out_channels = 512  # type: ignore[assignment]
    model = FasterRCNN(
        backbone,
        rpn_anchor_generator=AnchorGenerator(((48, 96, 160, 288, 512),), ((0.5, 1.0, 2.0),)),
        rpn_post_nms_top_n_train=400,
        box_head=TwoMLPHead(512 * 7 * 7, 4096),
        box_predictor=FastRCNNPredictor(4096, _CLASSES + 1),
        box_batch_size_per_image=128,
    ).train()
    model.to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], 1e-6, fused=True
    )

    def images_a_second(in_bf16: bool) -> float:
        started = time.perf_counter()
        for first in range(0, len(views), _BATCH):
            losses = []
            with torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
                for view in views[first : first + _BATCH]:
                    model.transform.min_size = (min(view.hw),)
                    target = {"boxes": view.boxes, "labels": view.labels}
                    losses += model([view.pixels.permute(2, 0, 1) / 255], [target]).values()
            torch.stack(losses).sum().backward()
            optimiser.step()
            optimiser.zero_grad()
        return len(views) / (time.perf_counter() - started)

    has_bf16 = fastest_training_float(torch.device("cpu")) == "bf16"
    kinds = {"torchvision fp32": False} | ({"torchvision bf16": True} if has_bf16 else {})
    return {
        name: max(images_a_second(in_bf16) for _ in range(2)) for name, in_bf16 in kinds.items()
    }
