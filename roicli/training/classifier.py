"""Learning classes from a few photos, by fitting only a `FitHead`'s class layers.

The RPN, the box regression and the fit serve any class, so they stay as they are.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roicli.choices import BACKGROUND, EVALUATION_THRESHOLD
from roicli.evaluating.evaluate import mean_ap50
from roicli.model.storage import save_weights
from roicli.model.weights import Factor, Weights
from roicli.ops.boxes import has_area, iou
from roicli.ops.logistic import fit_logistic
from roicli.reading.examples import Dataset, Example
from roicli.reporting import note, track
from roicli.training.background import background_unlike, region_rows
from roicli.training.few_photos import FirstLook
from roicli.training.other_objects import UNSURE
from roicli.training.targets import best_truth

_REGIONS = 100
_OBJECT_IOU, _BACKGROUND_IOU = 0.6, 0.4
_STORED_WEIGHT = 2.0  # of all the stored regions, against 1 for all the objects
# So few objects need a strong penalty on the weights. An input with more gain bears less of it.
_PENALTY, _FC7_GAIN, _FIT_GAIN = 0.15, 1.5, 10.0


def fit_classifier(
    look: FirstLook, validation: Dataset | None, settings: dict[str, Any], output: Path
) -> None:
    """The whole run, as `fit` is for the other recipe."""
    fitted, scores = with_fitted_classifier(look), {}
    if validation:
        detector = look.detector_of(fitted, threshold=EVALUATION_THRESHOLD)
        results = detector.map(lambda e: detector(e.path, e.proposals, "xyxy"), validation.examples)
        scores["val_map50"] = round(mean_ap50(validation, results), 4)
        note(f"val mAP@0.5 {100 * scores['val_map50']:.1f}")
    save_weights(fitted.with_history(step="train", **settings, **scores), output)


def with_fitted_classifier(look: FirstLook) -> Weights:
    source, dataset = look.source, look.dataset
    parts = look.detector.map(partial(_labelled_rows, look), dataset.examples)
    parts = track(parts, "Images", len(dataset.examples))
    rows, labels = (torch.cat(column) for column in zip(*parts, strict=True))
    stored = background_unlike(source, rows[labels > 0], labels[labels > 0])

    # The objects weigh as much as the dataset's background.
    count, (fit,) = len(dataset.classes), source.layers["fit_score"]
    totals = torch.tensor([1] + [1 / count] * count)
    shares = (totals / labels.bincount(minlength=count + 1))[labels]
    widths = [rows.shape[1] - fit.weight.shape[1] - 1, fit.weight.shape[1], 1]
    gains = torch.tensor([1, _FC7_GAIN, _FIT_GAIN]).repeat_interleave(torch.tensor(widths))
    weight, bias = fit_logistic(
        torch.cat([rows, stored]) * gains,
        torch.cat([labels, labels.new_zeros(len(stored))]),
        count + 1,
        _PENALTY / count,
        torch.cat([shares, torch.ones(len(stored)) * _STORED_WEIGHT / len(stored)]),
    )

    # The fit logit is linear in fc7, so its share of each class's logit can go into cls_score.
    of_mean, of_fc7, of_fit = (weight * gains).split(widths, 1)
    assert fit.bias is not None
    layers = {
        "cls_mean": (Factor(of_mean.contiguous(), bias),),
        "cls_score": (Factor(of_fc7 + of_fit * fit.weight, of_fit[:, 0] * fit.bias),),
    }
    spec = replace(
        source.spec, classes=(BACKGROUND, *dataset.classes), category_ids=dataset.category_ids
    )
    return replace(source.with_layers(layers), spec=spec)


def _labelled_rows(look: FirstLook, example: Example) -> tuple[Tensor, Tensor]:
    """Rows for an image's true boxes and its proposals, before and after the head moves them."""
    (scene, likely), is_object = look.at(example), ~example.crowd
    truths, crowds = (torch.from_numpy(example.boxes[rows]) for rows in (is_object, ~is_object))
    proposed = torch.from_numpy(scene.propose(example.proposals, "xyxy").boxes[:_REGIONS])
    boxes = torch.cat([truths, proposed, likely[:_REGIONS]])
    boxes = boxes[has_area(boxes)]
    overlap, nearest = best_truth(iou(truths, boxes))
    labels = torch.from_numpy(np.append(example.labels[is_object], 0))[nearest]
    is_background = (overlap < _BACKGROUND_IOU) & (best_truth(iou(crowds, boxes))[0] == 0)
    used = is_background | ((overlap >= _OBJECT_IOU) & (labels != UNSURE))
    return region_rows(look.source, scene, boxes[used].numpy()), (labels * ~is_background)[used]
