"""The `roicli` command: its subcommands, and how a process starts and ends."""

import gc
import glob
import io
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from roicli.cli import convert, detect, evaluate, features, inspect, review, score, train
from roicli.cli.help import Command, Commands
from roicli.errors import InputError, UsageError
from roicli.speed.memory import KERNELS, TRAINING_KERNELS, tune_process_memory
from roicli.writing.terminal import say, showing_reports

# Plain help: the boxed kind takes longer to import than everything else that --help needs.
app = typer.Typer(
    cls=Commands,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    add_completion=False,
    no_args_is_help=True,
)
# Click's UsageError, whether this Typer imports Click or carries its own copy.
_ParsingError: Any = typer.BadParameter.__base__
COMMANDS: dict[str, Callable[..., None]] = {
    "detect": detect.detect,
    "score": score.score,
    "propose": detect.propose,
    "features": features.features,
    "explain": inspect.explain,
    "train": train.train,
    "eval": evaluate.evaluate,
    "review": review.review,
    "compress": convert.compress,
    "average": convert.average,
    "background": train.background,
    "convert": convert.convert,
    "export": convert.export,
    "info": inspect.info,
    "cache": train.cache,
}
for name, command in COMMANDS.items():
    app.command(name, cls=Command)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"roicli {version('roicli')}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Find objects, score your own boxes and train detectors, with Faster R-CNN.

    Example: roicli detect photo.jpg --draw drawn/

    `roicli COMMAND --help` lists a command's options.
    """


def run(arguments: Sequence[str]) -> int:
    """Runs one command and returns its exit code."""
    try:
        with showing_reports():
            code = app(list(arguments) or ["--help"], prog_name="roicli", standalone_mode=False)
        return int(code or 0)
    except SystemExit as stop:
        # Typer turns a closed pipe into exit code 1; a reader that has enough is no failure.
        return 0 if isinstance(stop.__context__, BrokenPipeError) else int(stop.code or 0)
    except _ParsingError as error:
        say(f"error: {error.format_message()} (see --help)")
        return 2
    except (UsageError, InputError) as error:
        say(f"error: {error}")
        return 2 if isinstance(error, UsageError) else 1
    except OSError as error:
        say(f"error: {f'{error.filename}: ' if error.filename else ''}{error.strerror or error}")
        return 1


def expand_wildcards(argument: str) -> list[str]:
    """What a Unix shell makes of `*.jpg`, which Windows shells pass on as it is."""
    if argument.startswith("-") or not set(argument) & set("*?"):
        return [argument]
    return sorted(glob.glob(argument.replace("[", "[[]"), recursive=True)) or [argument]


def main() -> None:
    tune_process_memory(TRAINING_KERNELS if sys.argv[1:2] == ["train"] else KERNELS)
    gc.set_threshold(200_000)  # importing torch makes many objects and no garbage
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("ignore", module="PIL")  # odd EXIF, and sizes within our own limit
    arguments = sys.argv[1:]
    if os.name == "nt":
        arguments = [name for argument in arguments for name in expand_wildcards(argument)]
    code = run(arguments)
    try:
        sys.stdout.flush()
    except OSError as error:
        code = code or int(not isinstance(error, BrokenPipeError))
    # Every file is closed by now. Unloading torch would add a fifth to a short run.
    os._exit(code)
