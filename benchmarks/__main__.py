"""python -m benchmarks [SECTION...] [--device cuda] [--avx2]"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import training
from benchmarks.measure import ROICLI, Watched, show, wall_seconds, watch
from benchmarks.work import HEIGHT, SAMPLES, WIDTH, make_photos, write_boxes

# oneDNN (roicli, torch and OpenVINO), MKL and torch's own kernels. ONNX Runtime has no such switch.
AVX2_ONLY = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
}
PYTHON_API = """
import json, sys, time, roicli
detector, boxes = roicli.Detector(device=sys.argv[2]), json.load(open(sys.argv[1]))
photos = [(f"{sys.argv[3]}/{name}", rows) for name, rows in boxes.items()]
for apply in (map, detector.map):
    detector(*photos[0])
    started = time.perf_counter()
    list(apply(lambda photo: detector(*photo), photos))
    print(1000 * (time.perf_counter() - started) / len(photos))
"""


class Benchmark:
    def __init__(self, folder: Path, device: str, avx2: bool) -> None:
        self.folder, self.device, self.avx2 = folder, device, avx2
        self.count = 400 if device == "cuda" else 24 * min(len(os.sched_getaffinity(0)), 16)
        self.photos = make_photos(folder / "photos", [(WIDTH, HEIGHT)] * self.count)
        self.boxes = write_boxes(self.photos, 300)

    def detect(self, *options: object, photos: str = "photos") -> Watched:
        return watch("detect", self.folder / photos, "--device", self.device, *options)

    def peer(self, name: str) -> dict[str, float]:
        ran = subprocess.run(
            [sys.executable, "-m", "benchmarks.peers", name, self.folder],
            capture_output=True,
            text=True,
        )
        if ran.returncode:
            sys.exit(ran.stderr)
        return dict(json.loads(ran.stdout.splitlines()[-1]))

    def peers(self) -> None:
        """Milliseconds an image at 600x800, and that as a multiple of roicli's."""
        default = self.detect("-p", self.boxes)
        many = self.detect("-p", write_boxes(self.photos, 2000))
        figures = {
            "roicli detect": default.ms_per_image,
            "roicli detect, 2000 boxes": many.ms_per_image,
        }
        figures["roicli detect --weights dinov2"] = self.detect("--weights", "dinov2").ms_per_image
        figures["roicli features"] = self._features()
        api = subprocess.check_output(
            [sys.executable, "-c", PYTHON_API, self.boxes, self.device, self.folder / "photos"]
        )
        figures |= zip(
            ("Detector, one image at a time", "Detector.map"), map(float, api.split()), strict=True
        )
        self.peer("checkpoint")
        whole = self.folder / "classic.safetensors"
        subprocess.run(
            [*ROICLI, "convert", self.folder / "classic.pth", "--from", "chenyuntc", "-o", whole],
            check=True,
            capture_output=True,
        )
        figures["roicli detect, converted whole VGG16"] = self.detect(
            "-p", self.boxes, "--weights", whole
        ).ms_per_image
        others = (
            ["plain_cuda"]
            if self.device == "cuda"
            else ["plain", "open_vino", *([] if self.avx2 else ["onnx_runtime"])]
        )
        for name in others:
            figures |= self.peer(name)
        for name, ms in figures.items():
            ours = many if "2000" in name else default
            show(name, f"{ms:7.1f} ms  {ms / ours.ms_per_image:5.2f}x")
        show(
            "roicli's peak memory, 300 and 2000 boxes",
            f"{default.peak_megabytes:.0f} MB, {many.peak_megabytes:.0f} MB",
        )

    def dinov2(self) -> None:
        """The whole detector beside its backbone alone in other runtimes, in ms an image."""
        ours = self.detect("--weights", "dinov2")
        for name, ms in (
            {"roicli detect": ours.ms_per_image} | self.peer("dinov2_backbone")
        ).items():
            show(name, f"{ms:7.1f} ms  {ms / ours.ms_per_image:5.2f}x")
        show("roicli's peak memory", f"{ours.peak_megabytes:.0f} MB")

    def training(self) -> None:
        """Images a second, and roicli's as a multiple of that."""
        labels = training.make_dataset(self.folder / "labelled", 2 * self.count)
        ours = training.in_roicli(labels, 2 * self.count, self.device)
        peers = self.peer("plain_training") if self.device == "cpu" else {}
        for name, rate in ({"roicli train": ours} | peers).items():
            show(name, f"{rate:7.2f}  {ours / rate:5.2f}x")

    def _features(self) -> float:
        out = self.folder / "features"
        watch(
            "features", self.folder / "photos", "-p", self.boxes, "-o", out, "--device", self.device
        )
        times = sorted(path.stat().st_mtime for path in out.glob("*.npz"))[self.count // 4 - 1 :]
        return 1000 * (times[-1] - times[0]) / (len(times) - 1)

    def stages(self) -> None:
        """Time an image, as a multiple of that with 300 given boxes."""
        base, many = self.detect("-p", self.boxes).ms_per_image, write_boxes(self.photos, 2000)
        large = make_photos(self.folder / "large", [(4000, 3000)] * min(self.count, 24))
        # Every one a new shape, with the same mean area.
        sizes = [
            (WIDTH + (index // 2 + 1) % 190 * (-1) ** index, HEIGHT)[:: (-1) ** (index // 2)]
            for index in range(self.count)
        ]
        mixed = make_photos(self.folder / "mixed", sizes)
        runs = {
            "RPN proposals": self.detect(),
            "2000 boxes": self.detect("-p", many),
            "2000 boxes with --raw": self.detect("-p", many, "--raw"),
            "12-megapixel JPEGs": self.detect("-p", write_boxes(large, 300), photos="large"),
            "photos of mixed sizes": self.detect("-p", write_boxes(mixed, 300), photos="mixed"),
            "--draw": self.detect("-p", self.boxes, "--draw", self.folder / "drawn"),
        }
        for mode in ("align", "avg", "crop", "keras-max", "keras-resize"):
            runs[f"--pool {mode}"] = self.detect("-p", self.boxes, "--pool", mode)
        show("300 given boxes", f"{base:.1f} ms")
        for name, run in runs.items():
            show(name, f"{run.ms_per_image / base:.2f}x")

    def startup(self) -> None:
        """Whole processes, as multiples of `python -c "import torch"`."""
        detect = [*ROICLI, "detect", SAMPLES / "cat.jpg", "--device", self.device]
        commands = {
            "roicli detect photo.jpg": detect,
            "roicli detect photo.jpg --weights dinov2": [*detect, "--weights", "dinov2"],
            "roicli --help": [*ROICLI, "--help"],
            "a usage error": [*ROICLI, "detect", "x.jpg", "--pool", "none"],
        }
        base, *times = wall_seconds([[sys.executable, "-c", "import torch"], *commands.values()])
        show("import torch", f"{base:.2f} s")
        for name, seconds in zip(commands, times, strict=True):
            show(name, f"{seconds / base:.2f}x")

    def _paths(self, count: int) -> Path:
        path = self.folder / "paths.txt"
        path.write_text("".join(f"{self.photos[index % self.count]}\n" for index in range(count)))
        return path

    def scale(self) -> None:
        """Long runs use a small --size, to be over in a minute."""
        small = ("--size", 64, "--max-proposals", 10, "--device", self.device)
        run = watch("detect", "-", *small, stdin=self._paths(100_000), records=5000)
        show("first record of 100,000 paths", f"{run.moments[0].seconds:.1f} s")
        show("memory after 500 and 5,000 images", _memory(run, 500, 5000))
        make_photos(
            self.folder / "shapes",
            [(600 + index * 7 % 400, 600)[:: (-1) ** index] for index in range(240)],
        )
        show(
            "memory after 80 and 240 different sizes",
            _memory(self.detect(photos="shapes"), 80, 240),
        )
        few = make_photos(self.folder / "few", [(WIDTH, HEIGHT)] * 8)
        runs = [
            self.detect("-p", write_boxes(few, count), photos="few") for count in (1, 2000, 20_000)
        ]
        none, some, all_ = (run.ms_per_image for run in runs)
        show(
            "head time of 20,000 boxes over 2,000; peak memory",
            f"{(all_ - none) / (some - none):.1f}x; {runs[-1].peak_megabytes:.0f} MB",
        )

    def ray(self) -> None:
        """--ray local beside a plain run."""
        paths = self._paths(4 * self.count)
        plain, spread = (
            watch("detect", "-", *more, stdin=paths) for more in ((), ("--ray", "local"))
        )
        show("steady throughput", f"{plain.ms_per_image / spread.ms_per_image:.0%}")
        first, last = spread.moments[self.count], spread.moments[-1]
        show(
            "driver's processor time a record",
            f"{1000 * (last.cpu_seconds - first.cpu_seconds) / (3 * self.count - 1):.2f} ms",
        )
        long = watch(
            "detect",
            "-",
            "--ray",
            "local",
            "--size",
            32,
            "--max-proposals",
            1,
            "--no-refine",
            stdin=self._paths(10_000),
        )
        show("driver's memory after 1,000 and 10,000 images", _memory(long, 1000, 9990))


def _memory(run: Watched, *counts: int) -> str:
    return ", ".join(
        f"{run.moments[count - 1].megabytes or run.moments[count - 2].megabytes:.0f} MB"
        for count in counts
    )


def main() -> None:
    sections = ("peers", "dinov2", "training", "stages", "startup", "scale", "ray")
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(sections))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--avx2", action="store_true", help="as on a processor without VNNI")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(sections):
        parser.error(f"no section called {unknown.pop()}")
    os.environ.update(AVX2_ONLY if arguments.avx2 else {})
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(Path(folder), arguments.device, arguments.avx2)
        for name in arguments.sections or sections:
            section = getattr(benchmark, name)
            print(f"{name}: {section.__doc__}", flush=True)
            section()


main()
