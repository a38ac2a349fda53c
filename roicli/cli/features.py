"""`roicli features`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from roicli.choices import FeatureLayer
from roicli.cli import options as o
from roicli.errors import UsageError


def features(
    source: o.Sources,
    output: Annotated[
        Path, o.option("--output", "-o", help="A directory for .npz files, or a .tsv file.")
    ],
    layer: Annotated[FeatureLayer, o.option(help="Which layer's values.")] = "fc7",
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
    tsv = output_format == "tsv" or (not output_format and output.suffix.lower() == ".tsv")
    if not tsv and output.suffix.lower() == ".npz":
        raise UsageError(f"-o {output}: give a directory, which gets an .npz for each image")
    share = o.parse_shard(shard)
    sources = o.open_sources(source, output, resume, proposals, box_format, every)

    from roicli.cli.batch import Batch, Destination, results_directory
    from roicli.running.side_files import SideFiles
    from roicli.running.tasks import FeaturesTask
    from roicli.writing.directories import OutputTree
    from roicli.writing.formats import bottom_up_tsv

    options = {
        "device": device, "precision": precision, "pool": pool, "size": size, "tile": tile,
        "threshold": threshold, "nms": nms, "max_detections": max_detections, "refine": refine,
        "max_proposals": max_proposals, "classes": o.split_names(classes),
    }  # fmt: skip
    batch = Batch(sources, weights, backbone, options, ray)
    if tsv:
        files, destination = SideFiles(), Destination(output, "tsv", bottom_up_tsv)
    else:
        files = SideFiles(OutputTree(output, batch.protected), ".npz", shard=share[0])
        destination = Destination(results_directory(output, sources, share), "npz")
    raise typer.Exit(
        batch.run(FeaturesTask(layer, of_detections, tsv), destination, files, resume, share, jobs)
    )
