"""The photos and boxes that everything is timed on."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import roicli

SAMPLES = Path(roicli.__file__).with_name("samples")
WIDTH, HEIGHT = 800, 600


def make_photos(folder: Path, sizes: list[tuple[int, int]]) -> list[Path]:
    """A different crop of a sample photo for each size."""
    folder.mkdir()
    samples = [Image.open(path) for path in sorted(SAMPLES.glob("*.jpg"))]
    paths = [folder / f"{index:05d}.jpg" for index in range(len(sizes))]
    for index, (path, size) in enumerate(zip(paths, sizes, strict=True)):
        sample = samples[index % len(samples)]
        ImageOps.fit(sample, size, bleed=index / len(sizes) / 10).save(path, quality=90)
    return paths


def make_boxes(count: int, size: tuple[int, int] = (WIDTH, HEIGHT)) -> np.ndarray:
    """Sides from 5% to 95% of the photo's, evenly spread in their logarithm as proposals are."""
    rng = np.random.default_rng(count)
    extent = np.exp(rng.uniform(np.log(0.05), np.log(0.95), (count, 2)))
    corner = rng.uniform(0, 1 - extent)
    return (np.hstack([corner, corner + extent]) * np.tile(size, 2)).round(1)


def write_boxes(photos: list[Path], count: int) -> Path:
    path = photos[0].parent.with_name(f"{photos[0].parent.name}-{count}.json")
    boxes = {photo.name: make_boxes(count, Image.open(photo).size).tolist() for photo in photos}
    path.write_text(json.dumps(boxes))
    return path
