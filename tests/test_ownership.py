"""roicli replaces only its own files, removes its stale ones, and writes an output alone."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from tiny import photo, picture, tiny_weights, voc_xml, write

from roicli.files import locked, locked_directory
from roicli.model.storage import save_weights

KINDS = {
    ".txt": ("detect", "--format", "yolo", "--threshold", 0.2),
    ".xml": ("detect", "--format", "voc", "--threshold", 0.2),
    ".npz": ("features",),
}


@pytest.fixture
def run(cli, tiny):
    return lambda suffix, *more, **stdin: cli(*KINDS[suffix], "--weights", tiny, *more, **stdin)


def everything():
    """Hidden files and empty folders too."""
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.txt", "A dog on a beach.\n"),
        ("c.txt", ""),
        ("c.txt", "0 0.5 0.5 0.2 0.2\n"),
        ("c.txt", "0 0.5 0.5 0.2 0.2 0.9\n"),  # another detector's
        ("classes.txt", "owl\n"),
        ("classes.txt", "cat dog\n"),
        ("c.xml", voc_xml([])),
        ("c.xml", voc_xml([("cat", 1, 1, 9, 9)])),
        ("c.npz", "PK"),
    ],
)
def test_a_refused_run_changes_nothing(run, name, content, piped):
    names = [str(photo(image)) for image in ("a/x.jpg", "b.jpg", "c.jpg")]
    path = write(f"out/{name}", content)
    before = everything()
    ran = run(path.suffix, "-" if piped else ".", "-o", "out", stdin="\n".join(names).encode())
    assert ran.code == 2 and name in ran.err
    assert everything() == before


def test_the_refusal_comes_before_any_image_is_run(run):
    write("d/a.jpg", "damaged"), photo("d/b.jpg"), write("out/b.txt", "")
    assert "a.jpg" not in run(".txt", "d", "-o", "out").err


@pytest.mark.parametrize("suffix", KINDS)
def test_our_files_are_replaced_even_in_a_copy_but_not_once_edited(run, photos, suffix):
    run(suffix, "d", "-o", "first", "--threshold", 1)
    shutil.copytree("first", "out", copy_function=shutil.copy)
    ledgers = []
    for _ in range(2):
        assert run(suffix, "d", "-o", "out").code == 0
        ledgers.append(Path("out/.roicli-0.written").read_text().count("\n"))
    assert ledgers[0] == ledgers[1]
    edited = Path(f"out/c{suffix}")
    write(edited, edited.read_bytes()[::-1])
    os.utime(edited, (1, 1))
    before = everything()
    assert run(suffix, "d", "-o", "out").code == 2 and everything() == before


def test_other_peoples_files_may_lie_beside_ours(run, photos):
    classes = write("d/classes.txt", "\ufeffcat\r\ndog\r\n")
    write("d/notes.txt", "mine")
    assert run(".txt", "d", "-o", "d").code == 0
    assert classes.read_bytes() == "\ufeffcat\r\ndog\r\n".encode()


def test_the_class_list_changes_only_with_every_file_that_it_explains(run):
    other = tiny_weights()
    other = replace(other, spec=replace(other.spec, classes=("__background__", "owl", "emu")))
    save_weights(other, Path("birds"))
    photo("d/a.jpg"), photo("d/b.jpg")
    run(".txt", "d", "-o", "out")
    assert run(".txt", "d/a.jpg", "-o", "out", "--weights", "birds").code == 2
    assert run(".txt", "d", "-o", "out", "--weights", "birds").code == 0
    assert Path("out/classes.txt").read_text() == "owl\nemu\n"


def test_the_pages_of_a_file_that_now_fails_lose_their_results(run):
    photo("d/a.tif", save_all=True, append_images=[picture(seed=1)]), photo("d/b.jpg")
    run(".txt", "d", "-o", "out", "--draw", "drawn", "--crops", "drawn")
    assert Path("out/a_000001.txt").exists() and Path("drawn/a_000001.png").exists()
    write("d/a.tif", "damaged")
    run(".txt", "d", "-o", "out", "--draw", "drawn", "--crops", "drawn")
    left = [*Path().glob("*/a_*/*"), *Path().glob("*/a_*.*")]
    assert left == [] and Path("out/b.txt").exists()


def test_shards_and_whole_runs_know_each_others_files(run, photos):
    for shard in ("0/1", "1/2", "0/2", "0/1"):
        assert run(".txt", "d", "-o", "out", "--shard", shard).code == 0


@pytest.mark.parametrize("name", ["o.jsonl", "o.json", "o.csv"])
def test_an_output_file_replaces_only_ours_or_an_empty_one(detect, name):
    photo("x.jpg"), write(name, "my labels")
    before = everything()
    assert detect("x.jpg", "-o", name).code == 2 and everything() == before
    write(name, "")
    assert [detect("x.jpg", "-o", name).code for _ in range(2)] == [0, 0]
    write(name, "my labels")
    assert detect("x.jpg", "-o", name).code == 2 and Path(name).read_text() == "my labels"


def test_an_edited_drawing_with_a_marked_name_is_kept(detect):
    photo("d/x.jpg"), write("d/x.roicli.jpg", "retouched")
    assert detect("d", "--draw", "d").code == 0
    assert Path("d/x.roicli.jpg").read_text() == "retouched"


@pytest.mark.parametrize("suffix", KINDS)
@pytest.mark.parametrize("others", [[], ["d/b.jpg"]])
def test_a_result_does_not_outlive_its_images_failure(run, suffix, others):
    for name in ("d/a.jpg", *others):
        photo(name)
    pictures = () if suffix == ".npz" else ("--draw", "drawn", "--crops", "drawn")
    run(suffix, "d", "-o", "out", *pictures)
    earlier = [path for path in Path().glob("[!.]*/a*") if path.parent.name != "d"]
    earlier = [*filter(Path.is_file, earlier), *Path("drawn/a_crops").glob("*")]
    assert len(earlier) > (2 if pictures else 0)
    write("d/a.jpg", "damaged")
    assert run(suffix, "d", "-o", "out", *pictures).code == 1
    assert [path for path in earlier if path.exists()] == []
    assert Path(f"out/b{suffix}").exists() == bool(others)


def test_a_mistake_that_fails_every_image_removes_nothing(run):
    os.utime(photo("d/a.jpg"), (1, 1))
    run(".npz", "d", "-o", "out")
    assert run(".npz", "d", "-o", "out", "-p", write("p.csv", "60,60,10,10")).code
    assert Path("out/a.npz").exists()


@pytest.mark.parametrize("output", [("-o", "o.jsonl"), ("-o", "o.csv", "--resume")])
def test_a_second_run_on_a_file_is_refused(detect, output):
    photo("x.jpg")
    with locked(Path(output[1])):
        assert "another run is writing" in detect("x.jpg", *output).err
    assert detect("x.jpg", *output).code == 0
    assert not list(Path().glob(".*.lock"))


@pytest.mark.parametrize(
    ("output", "shard", "code"),
    [
        (("--format", "voc", "-o"), "1/2", 0),
        (("--format", "voc", "-o"), "0/2", 2),
        (("--format", "voc", "-o"), "1/3", 2),
        (("--draw",), "0/1", 2),
        (("--crops",), "1/2", 0),
    ],
)
def test_only_other_shards_may_share_a_directory(detect, photos, output, shard, code):
    write("out/.roicli-0-of-7.lock", "")  # as a killed run leaves it
    with locked_directory(Path("out"), (0, 2)):
        assert detect("d", *output, "out", "--shard", shard).code == code
