"""What `--help` shows."""

import re
import subprocess
import sys

import pytest
import typer

from roicli.cli import help
from roicli.cli.main import COMMANDS, app


def sections(text):
    """Each heading, with the first column of its rows."""
    return {
        heading: re.findall(r"^  (\S.*?)(?:  |$)", rows, re.MULTILINE)
        for heading, rows in re.findall(r"^(\w.*):\n((?:  .*\n)+)", text, re.MULTILINE)
    }


def test_every_command_is_listed_once_under_its_purpose(cli):
    shown = sections(cli("--help").out)
    assert shown["Look at images"][0] == "detect"
    assert shown["Other"] == ["cache", "--version", "-h, --help"], "add it to COMMAND_HEADINGS"
    listed = [name for names in shown.values() for name in names if name[0] != "-"]
    assert sorted(listed) == sorted(COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_is_listed_once_under_its_purpose_with_no_python_types(cli, command):
    text = cli(command, "--help").out
    assert not re.search(r"[<>{}]|\b(str|int|float|None|Literal|TEXT|INTEGER|FLOAT)\b", text)
    shown = sections(text)
    assert set(shown.pop("Other")) <= {"--clear", "-h, --help"}, "add it to OPTION_HEADINGS"
    listed = re.findall(r"--[\w-]+", " ".join(" ".join(rows) for rows in shown.values()))
    parameters = typer.main.get_command(app).commands[command].params
    flags = [flag for p in parameters for flag in p.opts + p.secondary_opts if flag[:2] == "--"]
    assert sorted(listed) == sorted(set(flags) - {"--clear"})


def test_an_option_shows_its_value_range_and_default(cli):
    text = cli("detect", "--help").out
    assert text.startswith("Usage: roicli detect [OPTIONS] SOURCE...\n")
    assert sections(text)["Input"][0] == "-p, --proposals PATH"
    assert "--precision auto|fp32|bf16|fp16|int8" in sections(text)["Hardware and long runs"]
    words = " ".join(text.split())
    assert "--threshold NUMBER Least score of a detection. From 0 to 1. Default: 0.5." in words
    assert "to write. Required." in " ".join(cli("train", "--help").out.split())
    assert "--detections PATH" in sections(cli("eval", "--help").out)["Input"]


def test_an_option_that_the_table_lacks_is_still_listed(cli, monkeypatch):
    monkeypatch.setitem(help.OPTION_HEADINGS, "Input", "")
    assert "--every N" in sections(cli("detect", "--help").out)["Other"]


def test_help_imports_nothing_slow():
    script = (
        "import sys; from roicli.cli.main import run; run([]); run(['train', '--help']); "
        "sys.exit(' '.join({'rich', 'torch', 'numpy'} & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)
