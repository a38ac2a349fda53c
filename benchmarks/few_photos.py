"""How good a detector gets from a few photos of a VOC-layout dataset, and how often it errs.

python -m benchmarks.few_photos DATA OTHER_PHOTOS [--weights dinov2] [--photos 1 3 10 100]
"""

import argparse
import random
import tempfile
import time
from itertools import islice
from pathlib import Path

import roicli
from roicli.reading.datasets.load import load_dataset
from roicli.reading.sources import images_under


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path, help="with the splits train and test")
    parser.add_argument("others", type=Path, help="photos without its classes")
    parser.add_argument("--weights")
    parser.add_argument("--photos", type=int, nargs="+", default=[1, 3, 10, 100])
    parser.add_argument("--draws", type=int, default=1)
    parser.add_argument("--most-others", type=int, default=100)
    given = parser.parse_args()
    names = [path.stem for path in load_dataset(given.data, "train", ()).photos]
    others = list(islice(images_under(given.others), given.most_others))
    for count, draw in ((count, draw) for count in given.photos for draw in range(given.draws)):
        with tempfile.TemporaryDirectory() as folder:
            split, weights = Path(folder, "split.txt"), Path(folder, "few.safetensors")
            split.write_text("\n".join(random.Random(draw).sample(names, count)))
            started = time.process_time()
            roicli.train(given.data, weights, split=split, weights=given.weights)
            seconds = time.process_time() - started
            score = roicli.evaluate(given.data, split="test", weights=weights)["map50_voc07"]
            results = roicli.Detector(weights).detect_many(others)
            alarms = sum(len(result.detections) > 0 for result in results)
        print(
            f"{count} photos, draw {draw}: VOC07 AP {100 * score:.1f}; false alarms in {alarms} of "
            f"{len(others)} photos; {seconds:.0f} core-seconds to train",
            flush=True,
        )


main()
