"""The manual's commands parse and run, and its links lead somewhere.

Every `sh` and `console` block of PAGES is run, in order, in a directory that has the files that the
manual speaks of. Two kinds are left out: one that needs a download, and one under a line such as
`<!-- not run: it needs a cluster -->`. So are the lines that call pip.
"""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import classic
import pytest
import typer
from test_video import film
from tiny import photo, shapes_dataset, voc_xml, write

from roicli.cli.main import app
from roicli.model import storage

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT / "roicli" / "samples"
MARKDOWN = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("weights/*.md")]
# Each page with whether it needs the shipped weights. An export takes long, so deploying.md is left
# to test_export.py.
PAGES = {
    "detecting": True, "evaluation": True, "training": False, "checkpoints": False,
    "scaling": False, "features": False, "inputs": False, "boxes": False, "output": False,
    "pooling": False, "scoring": False,
}  # fmt: skip
NEEDS_A_DOWNLOAD = re.compile(r"--weights (dinov2|imagenet)|--prompt|roicli review")
BLOCK = re.compile(r"(<!-- not run: .+ -->\n)?```(sh|console)\n((?s:.*?))```")


def page_text(page):
    return (ROOT / "docs" / f"{page}.md").read_text()


def commands(text, runnable_only=True):
    for left_out, kind, block in BLOCK.findall(text):
        lines = block.replace("\\\n", " ").splitlines()
        if kind == "console":
            lines = [line[2:] for line in lines if line.startswith("$ ")]
        if not (runnable_only and (left_out or any(map(NEEDS_A_DOWNLOAD.search, lines)))):
            yield from lines


def run_pipeline(cli, command):
    """roicli runs in this process, and other programs in a shell. Gives the last one's output."""
    piped = b""
    for stage in command.split(" | "):
        program, *arguments = shlex.split(stage, comments=True)
        if program == "roicli":
            ran = cli(*arguments, stdin=piped)
            assert ran.code == 0, f"{command}\n{ran.err}"
            piped = ran.out.encode()
        elif program != "pip" and (program != "jq" or shutil.which("jq")):
            piped = subprocess.check_output(stage, shell=True, input=piped)
    return piped.decode()


def make_the_readers_files(text):
    for folder in ("photos", "roicli/samples", "."):
        shutil.copytree(SAMPLES, folder, dirs_exist_ok=True)
    film("clip.mp4", "libx264")
    shutil.copy(SAMPLES / "cat.jpg", "photo.jpg")
    write("boxes.csv", re.findall(r"```csv\n(.*?)```", text + page_text("boxes"), re.DOTALL)[0])
    shapes_dataset("cells", train=2, val=1)
    shutil.copy("cells/ImageSets/Main/val.txt", "cells/ImageSets/Main/test.txt")
    photo("street/val/a.jpg")
    write("street/val/a.xml", voc_xml([("pedestrian", 5, 5, 50, 80), ("van", 60, 9, 99, 50)]))
    if "roicli convert" in text:
        layers = classic.make_layers("py-faster-rcnn", classes=21)
        Path(classic.save_caffe("", layers)).rename("VGG16_faster_rcnn_final.caffemodel")
        layers = classic.make_layers("keras-frcnn")
        Path(classic.save_keras("keras-frcnn", layers)).rename("model_frcnn.hdf5")
        Path("config.pickle").unlink()


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_the_manuals_commands_run(page, cli, tiny, monkeypatch):
    text = page_text(page)
    make_the_readers_files(text)
    if not PAGES[page]:
        monkeypatch.setattr(storage, "weights_file", lambda weights=None: Path(weights or tiny))
    if page == "evaluation":  # it goes on from the training guide
        run_pipeline(cli, f"{next(commands(page_text('training')))} --weights {tiny}")
    assert list(commands(text))
    for command in commands(text):
        run_pipeline(cli, command)


@pytest.mark.slow
def test_the_first_guides_record_is_what_roicli_writes(cli):
    shutil.copytree(SAMPLES, "photos")
    command, shown = re.findall(r"\$ (.*jsonl)\n(\{[^`]*)", page_text("detecting"))[0]
    shown, real = json.loads(shown), json.loads(run_pipeline(cli, command))
    (shown_cat,), (cat,) = shown.pop("detections"), real.pop("detections")
    assert shown == real and list(shown_cat) == list(cat) and shown_cat["label"] == cat["label"]
    assert cat["box"] == pytest.approx(shown_cat["box"], abs=20)  # processors differ


def test_every_command_in_any_page_is_one_that_roicli_accepts():
    known = typer.main.get_command(app).commands
    lines = [line for page in MARKDOWN for line in commands(page.read_text(), runnable_only=False)]
    calls = re.findall(r"(?:^|[/ ])roicli (\w[^|>&\n]*)", "\n".join(lines), re.MULTILINE)
    assert len(calls) > 50
    for call in calls:
        name, *arguments = shlex.split(call, comments=True)
        known[name].make_context(call, arguments)


def test_blocks_are_read_as_a_person_would():
    text = (
        "```console\n$ roicli a\ntry --prompt\n```\n<!-- not run: why -->\n```sh\nroicli b\n```\n"
        "```sh\nroicli c --weights dinov2\n```\n```sh\nroicli d \\\n-o e\nroicli f\n```\n"
    )
    assert list(commands(text)) == ["roicli a", "roicli d  -o e", "roicli f"]


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)


def anchors(path):
    """The headings' names in a link, by GitHub's rule."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in MARKDOWN:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert not broken


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text())
    assert set(listed) == {page.name for page in ROOT.glob("docs/*.md")}
