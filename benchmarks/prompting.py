"""python -m benchmarks.prompting: `score --prompt` against SigLIP on a batch of crops.

Both start from the photo's file and end with each box's best name. The names' vectors are made
beforehand. The crops run in transformers, at whichever precision is quickest on this machine.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import SiglipVisionModel, logging

from roicli import Detector
from roicli.choices import VOC_CLASSES
from roicli.prompting.published import TENSORS
from roicli.speed.memory import tune_process_memory

PHOTO = files("roicli") / "samples" / "coffee.jpg"
BATCH = 20  # crops; on a CPU, larger batches are no quicker


def published_model(dtype: torch.dtype, attention: str = "sdpa") -> SiglipVisionModel:
    logging.set_verbosity_error()  # it would list the text tower, which is not needed
    logging.disable_progress_bar()
    return SiglipVisionModel.from_pretrained(
        TENSORS.repository, revision=TENSORS.revision, dtype=dtype, attn_implementation=attention
    )


def random_boxes(count: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    sides = rng.uniform(0.1, 0.6, (count, 2))
    corners = rng.uniform(0, 1 - sides)
    return np.hstack([corners, corners + sides]) * np.tile(Image.open(PHOTO).size, 2)


@torch.inference_mode()
def by_crops(
    model: SiglipVisionModel, names: torch.Tensor, path: Path, boxes: np.ndarray
) -> list[int]:
    """The row of each box's best name."""
    photo = Image.open(path).convert("RGB")
    crops = [photo.resize((224, 224), Image.Resampling.BICUBIC, tuple(box)) for box in boxes]
    pixels = torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2) / 127.5 - 1
    batches = pixels.to(model.device, model.dtype).split(BATCH if names.is_cpu else len(boxes))
    vectors = torch.cat([model(batch).pooler_output for batch in batches])
    return (vectors.float() @ names.T).argmax(1).tolist()


def seconds(work: Callable[[], object], repeats: int, clock: Callable[[], float]) -> float:
    times = []
    for _ in range(repeats):
        started = clock()
        work()
        times.append(clock() - started)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    timed = partial(
        seconds, clock=time.process_time if parser.parse_args().cpu_time else time.perf_counter
    )
    tune_process_memory()
    detector = Detector(prompt=VOC_CLASSES)
    names = detector.prompt.words.vectors[: len(VOC_CLASSES)].to(detector.device)

    def peer(dtype: torch.dtype, attention: str) -> tuple[float, str, Callable[..., object]]:
        work = partial(
            by_crops, published_model(dtype, attention).to(detector.device), names, PHOTO
        )
        work(random_boxes(4))
        return timed(partial(work, random_boxes(4)), 1), f"{dtype}, {attention} attention", work

    half = torch.bfloat16 if detector.device.type == "cpu" else torch.float16
    settings = [(half, "sdpa"), (half, "eager"), (torch.float32, "sdpa")]
    _, setting, crops = min((peer(*own) for own in settings), key=lambda tried: tried[0])
    print(f"{torch.get_num_threads()} threads on {detector.device}; the crops run in {setting}\n")
    print("| Boxes | Crops, ms | roicli, ms | Ratio |\n|---|---|---|---|")
    for count, repeats in ((20, 3), (300, 1)):
        boxes = random_boxes(count)
        theirs = timed(partial(crops, boxes), repeats)
        ours = timed(partial(detector.score, PHOTO, boxes), 7)
        print(f"| {count} | {1000 * theirs:,.0f} | {1000 * ours:,.0f} | {theirs / ours:.1f} |")


if __name__ == "__main__":
    main()
