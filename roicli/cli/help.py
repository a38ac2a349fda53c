"""`--help`, with commands and options under headings that say what they are for."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from typer.core import TyperCommand, TyperGroup

# Whatever these tables do not name is listed last, under OTHER.
OTHER = "Other"
COMMAND_HEADINGS = {
    "Look at images": "detect score propose features explain",
    "Work with a labelled dataset": "train eval review",
    "Make and inspect weights": "info convert export compress average background",
    OTHER: "cache",
}
OPTION_HEADINGS = {
    "Input": "--split --val-split --proposals --box-format --box --every --class-map --apply",
    "Output": "--output --format --whole --layer --detections --raw --top --draw --crops --plot "
    "--coco-ids",
    "The checkpoint": "--from --class-names --config --anchor-sizes --anchor-ratios",
    "Model": "--weights --prompt --size --tile --max-proposals --pool --refine --backbone --siglip",
    "What is reported": "--threshold --classes --nms --max-detections",
    "Learning": "--epochs --rate --batch-size --seed --tune-from --head --hard-examples "
    "--other-objects --teacher --unlabelled",
    "A quicker model": "--calibrate --speed --rank --steps",
    "Hardware and long runs": "--device --precision --jobs --cache --resume --shard --ray",
    OTHER: "--clear --version --help",
}
# Options that have another purpose in one command than in the rest.
_EXCEPTIONS = {("eval", "--detections"): "Input"}
_PLACEHOLDERS = {int: "N", float: "NUMBER", Path: "PATH"}

Row = tuple[str, str]  # what the user types, and what it does


class Command(TyperCommand):
    """A subcommand. Typer's own help would show Python's types, and all options in one list."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(name for name, _ in self._arguments())]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        hints = get_type_hints(self.callback, include_extras=True)
        options = [
            (
                _EXCEPTIONS.get((str(self.name), flag)) or _heading(flag, OPTION_HEADINGS),
                _option_row(option, hints.get(str(option.name))),
            )
            for flag, option in _options(self, ctx)
        ]
        _write(formatter, ["Arguments"], [("Arguments", row) for row in self._arguments()])
        _write(formatter, OPTION_HEADINGS, options)

    def _arguments(self) -> list[Row]:
        arguments: list[Any] = [p for p in self.params if p.param_type_name == "argument"]
        return [(argument.metavar, argument.help) for argument in arguments]


class Commands(TyperGroup):
    """`roicli` itself."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        listed = {
            name: (_heading(name, COMMAND_HEADINGS), (name, str(command.help).splitlines()[0]))
            for name, command in self.commands.items()
        }
        rows = [listed[name] for name in _in_order(listed, COMMAND_HEADINGS)]
        rows += [(OTHER, _option_row(option, None)) for _, option in _options(self, ctx)]
        _write(formatter, COMMAND_HEADINGS, rows)


def _options(command: Any, ctx: Any) -> list[tuple[str, Any]]:
    """Each option with its long flag."""
    options = {
        max(parameter.opts, key=len): parameter
        for parameter in command.get_params(ctx)
        if parameter.param_type_name == "option"
    }
    return [(flag, options[flag]) for flag in _in_order(options, OPTION_HEADINGS)]


def _in_order(names: Iterable[str], headings: Mapping[str, str]) -> list[str]:
    order = " ".join(headings.values()).split()
    return sorted(names, key=lambda name: order.index(name) if name in order else len(order))


def _heading(name: str, headings: Mapping[str, str]) -> str:
    return next((heading for heading, names in headings.items() if name in names.split()), OTHER)


def _option_row(option: Any, hint: Any) -> Row:
    flags = " / ".join([", ".join(sorted(option.opts, key=len)), *option.secondary_opts])
    if option.is_flag:
        return flags, option.help
    kind, declared = get_args(hint)  # from Annotated[kind, typer.Option(...)]
    sentences = [option.help]
    if declared.max is not None:
        sentences.append(f"From {declared.min:,} to {declared.max:,}.")
    if option.required:
        sentences.append("Required.")
    elif option.default is not None:
        sentences.append(f"Default: {option.default}.")
    return f"{flags} {option.metavar or _placeholder(kind)}", " ".join(sentences)


def _placeholder(kind: Any) -> str:
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]
    if get_origin(kind) is Literal:
        return "|".join(get_args(kind))
    return _PLACEHOLDERS.get(kind, "NAME")


def _write(formatter: Any, headings: Iterable[str], rows: list[tuple[str, Row]]) -> None:
    # Padded alike, so that all sections' descriptions start in one column.
    width = min(max((len(name) for _, (name, _) in rows), default=0), 24)
    for heading in headings:
        if own := [(name.ljust(width), text) for under, (name, text) in rows if under == heading]:
            with formatter.section(heading):
                formatter.write_dl(own, col_max=width)
