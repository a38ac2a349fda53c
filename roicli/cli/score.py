"""`roicli score`."""

import sys
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

from roicli.cli import options as o
from roicli.cli.detect import Output
from roicli.cli.printing import exit_with_summary, print_results
from roicli.errors import UsageError
from roicli.text import counted, some


def score(
    source: o.Sources,
    proposals: o.Proposals = None,
    box_format: o.BoxFormatOption = None,
    prompt: o.PromptOption = None,
    output: Output = None,
    output_format: Annotated[
        Literal["jsonl", "json", "table", "csv"] | None,
        o.option(
            "--format", help="Default: by the suffix of -o, a table on a terminal, else jsonl."
        ),
    ] = None,
    top: Annotated[int, o.option(help="Classes listed for each box.", min=1, metavar="N")] = 5,
    draw: Annotated[
        Path | None, o.option(help="Write images with both labels here.", metavar="DIR")
    ] = None,
    refine: Annotated[
        bool,
        o.option(
            "--refine/--no-refine", help="With --prompt, look again at doubtful boxes' crops."
        ),
    ] = False,
    pool: o.Pool = None,
    size: o.Size = None,
    tile: o.Tile = False,
    every: o.Every = 1,
    weights: o.WeightsFile = None,
    backbone: o.Backbone = None,
    siglip: o.Siglip = None,
    device: o.Device = "auto",
    precision: o.PrecisionOption = "auto",
    resume: o.Resume = False,
    shard: o.Shard = None,
    jobs: o.Jobs = None,
    ray: o.Ray = None,
) -> None:
    """Say what is in each of your boxes.

    Example: roicli score photos/ -p boxes.csv -o scored.csv
    """
    output = o.output_path(output)
    share = o.parse_shard(shard)
    sources = o.open_sources(source, output, resume, proposals, box_format, every)
    if not sources.may_have_boxes:
        raise UsageError("score needs your boxes: give them with -p, or find some with detect")

    from roicli.running.outputs import Outputs
    from roicli.writing.formats import SCORE_FORMATS, choose_format

    name = output_format or ("table" if not output and sys.stdout.isatty() else None)
    outputs = Outputs(choose_format(SCORE_FORMATS, name, output), output, resume, share, draw)
    outputs.check(sources)

    from roicli.running.job import run_job
    from roicli.running.model import LoadedModel
    from roicli.running.tasks import ScoreTask

    model = LoadedModel(
        weights, backbone, ray, device=device, precision=precision, pool=pool, size=size, tile=tile,
        refine=refine, prompt=o.joined_prompt(prompt), siglip=siglip,
    )  # fmt: skip
    task = ScoreTask(top, bool(draw))
    tally = run_job(task, sources, model, outputs, jobs, print_results)
    exit_with_summary(tally, task.noun, _unknown(tally.unknown_labels))


def _unknown(labels: Counter[str]) -> str | None:
    if not labels:
        return None
    names = some([name for name, _ in labels.most_common()], 5)
    return (
        f"warning: the model does not know the labels of {counted(labels.total(), 'box')} "
        f"({names}); to have them judged, list all your classes in --prompt"
    )
