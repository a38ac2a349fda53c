import errno
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from tiny import photo, write

from roicli.cli.main import COMMANDS
from roicli.writing.journal import Journal


def start(tiny, *arguments, **more):
    command = [
        sys.executable,
        "-m",
        "roicli",
        "detect",
        "--weights",
        tiny,
        "--threshold",
        "0.2",
        *arguments,
    ]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **more
    )


def contents(output):
    paths = [Path(output)] if Path(output).is_file() else Path(output).rglob("*")
    return {
        path.relative_to(output): path.read_bytes()
        for path in paths
        if path.is_file() and "/." not in str(path)
    }


def test_proposing_and_then_detecting_is_detecting(cli, detect, tiny, photos):
    piped = detect("-", stdin=cli("propose", "d", "--weights", tiny).out.encode()).records
    for one, other in zip(piped, detect("d").records, strict=True):
        assert [{**found, "source": None} for found in one["detections"]] == [
            {**found, "source": None} for found in other["detections"]
        ]


@pytest.mark.parametrize("name", ["x.jpg", "x.png", "x.bmp", "x.gif", "x.webp", "x.tif", "x.ppm"])
def test_an_image_on_stdin(detect, name):
    assert detect("-", stdin=photo(name).read_bytes()).record == detect(name).record | {
        "image": "-"
    }


def test_lines_on_stdin(detect):
    photo("BMW.jpg")
    lines = [
        "BMW.jpg\r",
        "",
        '{"image": "BMW.jpg", "boxes": [[1, 2, 30, 40]]}',
        "{broken",
        '{"boxes": []}',
        '{"image": "BMW.jpg", "error": "x"}',
    ]
    ran = detect("-", stdin="\n".join(lines).encode())
    assert [record.get("proposals") for record in ran.records] == ["rpn", "stdin", None, None, None]
    assert ran.code == 1 and "stdin line 4" in ran.err


@pytest.mark.slow
def test_a_program_can_converse_and_hang_up(tiny, photos):
    with start(tiny, "-", bufsize=0) as process:
        for name in photos[:2]:
            process.stdin.write(f"{name}\n".encode())
            assert json.loads(process.stdout.readline())["image"] == name
        process.stdout.close()
        process.stdin.write(f"{photos[0]}\n".encode())
        assert (process.wait(60), process.stderr.read()) == (0, b"")


@pytest.mark.slow
def test_ctrl_c_is_quiet_and_can_be_resumed(detect, tiny, photos):
    with start(
        tiny,
        "-",
        "-o",
        "o.jsonl",
        bufsize=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdin.write(f"{photos[0]}\nmissing.jpg\n".encode())
        assert b"missing.jpg" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130 and b"Traceback" not in process.stderr.read()
    detect(
        "-",
        "-o",
        "o.jsonl",
        "--resume",
        stdin="\n".join([photos[0], "missing.jpg", *photos[1:]]).encode(),
    )
    assert [json.loads(line)["image"] for line in Path("o.jsonl").read_text().splitlines()] == [
        photos[0],
        "missing.jpg",
        *photos[1:],
    ]


@pytest.fixture
def disk_fills_up(monkeypatch):
    """Once, in the middle of the next run's third record."""

    def arm():
        append, calls = Journal.append, iter(range(99))

        def failing(journal, line):
            if next(calls) != 2:
                return append(journal, line)
            append(journal, line[:40])
            raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(Journal, "append", failing)

    return arm


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jsonl", "json", "csv", "coco", "table", "voc", "yolo"])
@pytest.mark.parametrize("has_earlier_output", [False, True])
def test_a_failed_run_keeps_what_was_there_and_resumes(
    detect, photos, disk_fills_up, name, has_earlier_output
):
    detect("d", "--format", name, "-o", "whole")
    if has_earlier_output:
        detect("d", "--format", name, "-o", "out", "--max-detections", 1)
    earlier = contents("out")
    disk_fills_up()
    failed = detect("d", "--format", name, "-o", "out")
    assert failed.code == 1 and "No space" in failed.err
    if has_earlier_output:
        assert contents("out") == earlier
    refused = detect("d", "--format", name, "-o", "out", "--resume", "--nms", 0.9)
    assert refused.code == 2 and "nms was" in refused.err
    resumed = detect("d", "--format", name, "-o", "out", "--resume")
    assert resumed.code == 0 and "2 done before" in resumed.err
    assert contents("out") == contents("whole")


def test_resume_refuses_other_weights_and_unknown_files(cli, detect, photos):
    detect("d", "-o", "o.jsonl")
    assert "weights was" in cli("detect", "d", "-o", "o.jsonl", "--resume").err
    assert detect("d", "-o", write("mine.jsonl", "notes\n"), "--resume").code == 2
    assert Path("mine.jsonl").read_text() == "notes\n"


def test_resume_knows_an_image_by_any_path_and_makes_missing_drawings(detect, photos):
    detect("d", "-o", "o.jsonl")
    assert (
        "4 done before"
        in detect(Path("d").absolute(), "-o", "o.jsonl", "--resume", "--draw", "drawn").err
    )
    assert (
        len(Path("o.jsonl").read_text().splitlines()) == len(list(Path("drawn").rglob("*.*"))) == 4
    )
    detect(photos[0], "-o", "o.csv")
    assert detect(photos[1], "-o", "o.csv", "--resume").code == 2


def test_interrupted_features_leave_the_earlier_ones(cli, tiny, photos, disk_fills_up):
    cli("features", "d", "-o", "f", "--weights", tiny)
    earlier = Path("f/a/x.npz").read_bytes()
    disk_fills_up()
    assert cli("features", "d", "-o", "f", "--weights", tiny, "--layer", "pool5").code == 1
    assert Path("f/a/x.npz").read_bytes() == earlier


def test_a_run_in_which_nothing_works_keeps_the_earlier_output(detect):
    detect(photo("x.jpg"), "-o", "o.jsonl")
    earlier = Path("o.jsonl").read_text()
    assert detect("typo.jpg", "-o", "o.jsonl").code == 1
    assert Path("o.jsonl").read_text() == earlier


def test_shards_together_are_one_run(detect, photos):
    shards = [
        detect("d", "--shard", f"{index}/3", "--format", "voc", "-o", "parts") for index in range(3)
    ]
    assert [ran.err.split()[0] for ran in shards] == ["2", "1", "1"]
    detect("d", "--format", "voc", "-o", "whole")
    assert contents("parts") == contents("whole")
    records = [
        record for index in range(3) for record in detect("d", "--shard", f"{index}/3").records
    ]
    assert sorted(records, key=lambda record: record["image"]) == detect("d").records


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(cli, command):
    assert f"Example: roicli {command}" in cli(command, "--help").out


def test_help_and_usage_errors_import_no_torch():
    script = (
        "import sys; from roicli.cli.main import run; run(['detect', '--help']); run(['detect', "
        "'x', '-p', 'y']); sys.exit('torch' in sys.modules or 'numpy' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_resuming_with_other_inputs_loses_nothing(cli, detect, tiny, photos, monkeypatch):
    cli("features", "d/a", "-o", "f", "--weights", tiny)
    refused = cli("features", "d/b", "-o", "f", "--weights", tiny, "--resume")
    assert refused.code == 2 and "source directory was" in refused.err
    detect("-", "-o", "o.json", stdin=photos[0].encode())
    assert "is finished" in detect("-", "-o", "o.json", "--resume", stdin=photos[1].encode()).err
    detect("d", "-o", "o.jsonl")
    assert "crops was False" in detect("d", "-o", "o.jsonl", "--resume", "--crops", "c").err
    monkeypatch.chdir("d")
    assert "resume there" in detect(".", "-o", "../o.jsonl", "--resume").err


def test_piped_paths_leave_out_drawings_and_boxes_in_a_string_are_an_error(detect, photos):
    detect("d/b", "--draw", "d/b")
    names = "\n".join(map(str, sorted(Path("d/b").iterdir())))
    assert (
        "x.roicli.jpg" in names and detect("-", stdin=names.encode()).record["image"] == photos[2]
    )
    line = json.dumps({"image": photos[0], "boxes": "[[1, 2, 50, 60]]"})
    assert "rows of 4 numbers" in detect("-", stdin=line.encode()).record["error"]
