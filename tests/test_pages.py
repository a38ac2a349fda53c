"""Multi-page TIFF and animations, and what a directory holds besides images."""

import json
import ntpath
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin
from tiny import photo, picture, write

from roicli.cli.main import expand_wildcards
from roicli.reading import sources
from roicli.reading.frames import has_frames, read_frames

PAGES = [picture(seed=seed).quantize(64).convert("RGB") for seed in range(3)]


def paged(name, pages=PAGES, **options):
    first, *rest = (page.copy() for page in pages)
    first.save(name, save_all=True, append_images=rest, **options)
    return Path(name)


@pytest.mark.parametrize("name", ["x.gif", "x.webp", "x.png", "x.tif"])
def test_each_page_has_its_pixels_and_time(name):
    frames = list(read_frames(paged(name, duration=[100, 250, 50], lossless=True)))
    assert [frame.time for frame in frames] == ([None] * 3 if name == "x.tif" else [0, 0.1, 0.35])
    for frame, page in zip(frames, PAGES, strict=True):
        assert np.array_equal(frame.image, page)
    assert has_frames(Path(name)) and not has_frames(photo(name))


def test_pages_give_the_records_and_files_of_single_images(cli, detect, tiny):
    pages = [PAGES[0], picture(60, 100).convert("L"), PAGES[2]]
    for number, page in enumerate(pages):
        page.save(f"{number}.png")
    singles = detect("0.png", "1.png", "2.png", "--draw", "o").records
    records = detect(paged("x.tif", pages), "--draw", "o").records
    assert records == [one | {"image": "x.tif", "frame": n} for n, one in enumerate(singles)]
    assert Path("o/x_000001.png").read_bytes() == Path("o/1.png").read_bytes()
    assert [r["frame"] for r in detect("x.tif", "--every", 2).records] == [0, 2]
    proposed = cli("propose", "x.tif", "--weights", tiny).out.encode()
    for stdin in (Path("x.tif").read_bytes(), proposed):
        piped = detect("-", stdin=stdin).records
        assert [(r["frame"], r["width"]) for r in piped] == [(0, 120), (1, 60), (2, 120)]


def test_a_turned_page_is_turned_once(detect):
    records = detect(paged("x.tif", tiffinfo={0x0112: 6})).records
    assert [(record["width"], record["height"]) for record in records] == [(90, 120)] * 3


def test_previews_are_not_pages():
    with TiffImagePlugin.AppendingTiffWriter("x.tif", new=True) as file:
        for image, kind in ((picture(), 0), (picture(12, 9), 1)):
            image.save(file, "TIFF", tiffinfo={254: kind})
            file.newFrame()
    assert Image.open("x.tif").n_frames == 2 and not has_frames(Path("x.tif"))
    assert not has_frames(paged("x.jpg", format="MPO"))


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("name", ["x.gif", "x.tif"])
def test_pages_cut_short_give_the_whole_ones_and_an_error(detect, name):
    whole = paged(name).read_bytes()
    ran = detect(write(name, whole[: len(whole) // 2]))
    assert ran.code == 1 and "detections" in ran.records[0] and "error" in ran.records[1]


def test_coco_results_never_mix_pages(detect):
    ran = detect(paged("x.gif"), photo("y.jpg"), "--format", "coco")
    assert ran.code == 1 and "cannot hold" in ran.err
    assert {entry["file_name"] for entry in json.loads(ran.out)} == {"y.jpg"}


def test_shards_name_pages_as_one_run_does(detect):
    names = paged("x.gif"), paged("x.tif"), photo("x.png")
    detect(*names, "--draw", "whole")
    for index in range(3):
        detect(*names, "--draw", "shared", "--shard", f"{index}/3")
    assert sorted(os.listdir("shared")) == sorted(os.listdir("whole"))
    assert len(os.listdir("whole")) == 7


@pytest.mark.skipif(os.name == "nt", reason="needs pipes and links")
def test_pipes_and_looping_links_in_a_directory_do_not_stop_the_run(detect):
    photo("d/z.jpg")
    os.mkfifo("d/pipe.jpg")
    for name, target in {"a": "a", "b.jpg": "b.jpg", "c.jpg": "pipe.jpg", "up": "."}.items():
        os.symlink(target, f"d/{name}")
    found = [(record["image"], "error" in record) for record in detect("d").records]
    assert found == [("d/b.jpg", True), ("d/z.jpg", False)]


def test_wildcards_are_expanded_for_windows():
    for name in ("b.jpg", "a.jpg", "c.png", "[1]/d.jpg"):
        write(name, "")
    assert expand_wildcards("*.jpg") == ["a.jpg", "b.jpg"]
    assert expand_wildcards("[1]/?.jpg") == [os.path.join("[1]", "d.jpg")]
    assert expand_wildcards("*.gif") == ["*.gif"]


def test_sources_on_two_windows_drives_get_distinct_names(monkeypatch):
    monkeypatch.setattr(sources, "os", SimpleNamespace(path=ntpath))
    root = sources.common_root([r"C:\p\a", r"D:\p\a", r"c:\p\b"])
    paths = r"C:\p\a\x.jpg", r"D:\p\a\x.jpg", r"\\nas\share\x.jpg"
    names = [sources.name_below(root, path) for path in paths]
    assert names == [r"a\x.jpg", r"D\p\a\x.jpg", r"nas_share\x.jpg"]
