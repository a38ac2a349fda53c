"""`roicli features`."""

from pathlib import Path
from typing import Annotated, Literal

from roicli.choices import FeatureLayer
from roicli.cli import options as o
from roicli.cli.printing import exit_with_summary, print_results


def features(
    source: o.Sources,
    output: Annotated[
        Path, o.option("--output", "-o", help="A directory for .npz files, or a .tsv file.")
    ],
    layer: Annotated[
        FeatureLayer | None, o.option(help="Whose values. Default: fc7, or mean for dinov2.")
    ] = None,
    of_detections: Annotated[
        bool,
        o.option("--detections", help="One vector for each final detection, not each proposal."),
    ] = False,
    output_format: Annotated[
        Literal["npz", "tsv"] | None,
        o.option(
            "--format", help="tsv is bottom-up-attention's layout. Default: by the suffix of -o."
        ),
    ] = None,
    proposals: o.Proposals = None,
    box_format: o.BoxFormatOption = None,
    threshold: o.Threshold = 0.5,
    nms: o.Nms = None,
    max_detections: o.MaxDetections = None,
    classes: o.Classes = None,
    max_proposals: o.MaxProposals = None,
    refine: o.Refine = None,
    pool: o.Pool = None,
    size: o.Size = None,
    tile: o.Tile = False,
    every: o.Every = 1,
    weights: o.WeightsFile = None,
    backbone: o.Backbone = None,
    device: o.Device = "auto",
    precision: o.PrecisionOption = "auto",
    resume: o.Resume = False,
    shard: o.Shard = None,
    jobs: o.Jobs = None,
    ray: o.Ray = None,
) -> None:
    """Write each box's feature vector.

    Example: roicli features photos/ -p boxes.csv -o features/
    """
    path, share = o.output_path(output), o.parse_shard(shard)
    sources = o.open_sources(source, path, resume, proposals, box_format, every)

    from roicli.running.outputs import Outputs
    from roicli.writing.formats import FEATURE_FORMATS, choose_format

    outputs = Outputs(choose_format(FEATURE_FORMATS, output_format, path), path, resume, share)
    outputs.check(sources)

    from roicli.running.job import run_job
    from roicli.running.model import LoadedModel
    from roicli.running.tasks import FeaturesTask

    model = LoadedModel(
        weights, backbone, ray, device=device, precision=precision, pool=pool, size=size, tile=tile,
        threshold=threshold, nms=nms, max_detections=max_detections, refine=refine,
        max_proposals=max_proposals, classes=o.split_names(classes),
    )  # fmt: skip
    task = FeaturesTask(
        outputs.format, model.detector.model.head.feature_layer(layer), of_detections
    )
    exit_with_summary(run_job(task, sources, model, outputs, jobs, print_results), task.noun)
