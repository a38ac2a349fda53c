"""`roicli explain`: follows one box through the second stage."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from roicli.errors import UsageError, naming
from roicli.files import Protected, check_output_file, write_whole
from roicli.inference.encoded import EncodedImage
from roicli.ops.pooling import bin_cells
from roicli.results.drawing import encode_picture
from roicli.running.model import LoadedModel
from roicli.tools.explanation import Explanation
from roicli.writing.ownership import check_signed


def explain(
    image: Path, box: Sequence[float], output: Path | None, **model_options: Any
) -> Explanation:
    """With `output`, also writes its picture."""
    if len(box) != 4 or box[2] <= box[0] or box[3] <= box[1]:
        raise UsageError("`box=` must be x1,y1,x2,y2 with x1 < x2 and y1 < y2")
    if output:
        if output.suffix.lower() not in (".png", ".jpg", ".jpeg"):
            raise UsageError(f"{output}: the picture's name must end in .png or .jpg")
        check_output_file(output)
        Protected([image]).check(output)
        check_signed(output)
    detector = LoadedModel(**model_options).detector
    with naming(image):
        photo = detector.read(image)
    scene = detector.encode(photo)
    result = scene.detect([box], "xyxy")
    if result.proposals.skipped[0]:
        raise UsageError(f"`box=` lies outside the {photo.width}x{photo.height} image")
    encoded, pool = scene.encoded, detector.model.pool
    assert isinstance(encoded, EncodedImage)
    boxes = torch.from_numpy(result.proposals.boxes).to(encoded.device)
    maps, rois = pool.under_grid(encoded.maps, encoded.rois(boxes))
    cells, energy = (
        (rois[0, 1:] / pool.stride).tolist(),
        maps.float()[0].abs().mean(0).cpu().numpy(),
    )
    rows, columns = (
        bin_cells(pool.rule, cells[1 - axis], cells[3 - axis], energy.shape[axis])
        for axis in (0, 1)
    )
    explanation = Explanation(result, detector.pool, cells, rows, columns, energy)
    if output:
        write_whole(output, encode_picture(explanation.picture(photo.pixels), output.suffix))
    return explanation
