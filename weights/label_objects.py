"""Have DETR mark the objects in a dataset's photos, including those that its labels leave out.

    python weights/label_objects.py DATASET SPLIT_FILE OUTPUT.jsonl

DATASET is in VOC layout, and SPLIT_FILE lists one photo's name a line. Each line of the output
holds one photo's boxes (x1 y1 x2 y2 in pixels), scores and COCO labels. Run it again to resume.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import DetrForObjectDetection, DetrImageProcessor

MODEL = "facebook/detr-resnet-50"
SIZE = {"shortest_edge": 480, "longest_edge": 800}
LOWEST_SCORE = 0.2


class Labeller:
    """DETR, with its costly parts in bf16 and its boxes in fp32."""

    def __init__(self) -> None:
        self.processor = DetrImageProcessor.from_pretrained(MODEL, size=SIZE)
        self.model = DetrForObjectDetection.from_pretrained(MODEL, use_kernels=False).eval()
        self.model.model.to(torch.bfloat16, memory_format=torch.channels_last)

    @torch.inference_mode()
    def __call__(self, path: Path) -> dict[str, Any]:
        image = Image.open(path).convert("RGB")
        pixels = self.processor(image, return_tensors="pt").pixel_values
        pixels = pixels.to(torch.bfloat16, memory_format=torch.channels_last)
        queries = self.model.model(pixels).last_hidden_state[0].float()
        # The last class is "no object"; a box is a centre and a size, as fractions of the photo.
        scores, classes = self.model.class_labels_classifier(queries).softmax(1)[:, :-1].max(1)
        centres, sizes = self.model.bbox_predictor(queries).sigmoid().chunk(2, 1)
        boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], 1).clamp(0, 1)
        boxes *= torch.tensor(image.size * 2)
        kept = scores >= LOWEST_SCORE
        return {
            "image": path.name,
            "boxes": [[round(x, 1) for x in box] for box in boxes[kept].tolist()],
            "scores": [round(score, 3) for score in scores[kept].tolist()],
            "labels": [self.model.config.id2label[i] for i in classes[kept].tolist()],
        }


def finished(output: Path) -> set[str]:
    """Return the photos already in `output`, and cut off a line left half written."""
    with output.open("a+b") as file:
        file.seek(0)
        whole = [line for line in file if line.endswith(b"\n")]
        file.truncate(sum(map(len, whole)))
    return {json.loads(line)["image"] for line in whole}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", type=Path)
    parser.add_argument("split", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()

    names = [f"{stem}.jpg" for stem in args.split.read_text(encoding="utf-8").split()]
    done = finished(args.output)
    label = Labeller()
    with args.output.open("a", encoding="utf-8") as output:
        for name in names:
            if name not in done:
                record = label(args.dataset / "JPEGImages" / name)
                print(json.dumps(record), file=output, flush=True)


if __name__ == "__main__":
    main()
