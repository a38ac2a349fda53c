"""The losses of a classic model that learns from a teacher as well as from labels."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from roicli.model.faster_rcnn import FasterRCNN
from roicli.model.head import Scores
from roicli.model.layers import as_module
from roicli.model.pooling import RoIPooling
from roicli.model.weights import Factor, Weights
from roicli.ops.boxes import deltas_between, has_area, iou
from roicli.training.losses import DetectionLoss, box_errors, head_losses
from roicli.training.targets import Targets, best_truth
from roicli.training.teacher import Lesson, Teacher
from roicli.training.views import View

_TEMPERATURE = 2.0  # softer scores also tell which other classes a region resembles
_TEACHERS_SHARE = 0.5  # of the class loss
_FEATURE_WEIGHT = 4.0  # their gradient is then as large as all the others
_NEAR_IOU = 0.3


def readers(student: Weights, teacher: Teacher, device: torch.device) -> dict[str, nn.Module]:
    """Layers, only for training, that predict the teacher's features from the student's."""
    generator = torch.Generator().manual_seed(0)
    channels = student.layers["rpn_conv"][0].weight.shape[1]
    shapes = {
        "map_reader": (teacher.map_width, channels, 1, 1),
        "vector_reader": (teacher.vector_width, len(student.layers["fc7"][-1].weight)),
    }
    return {
        name: as_module(
            (Factor(torch.randn(shape, generator=generator) / 100, torch.zeros(shape[0])),)
        ).to(device)
        for name, shape in shapes.items()
    }


class TaughtLoss(DetectionLoss):
    """Adds the teacher's scores (Hinton et al. 2015), boxes and features (Romero et al. 2015)."""

    names = (*DetectionLoss.names, "teacher", "features")

    def __init__(
        self,
        model: FasterRCNN,
        pools: Mapping[str, RoIPooling],
        mining: bool,
        generator: torch.Generator,
        background: Tensor | None,
        teacher: Teacher,
        readers: Mapping[str, nn.Module],
    ) -> None:
        super().__init__(model, pools, mining, generator, background)
        self._teacher, self._readers = teacher, readers

    def _second_stage(self, view: View, maps: Tensor, regions: Tensor, targets: Targets) -> Tensor:
        head, lesson = self.model.head, self._teacher.lesson(view, regions, maps.shape[2:])
        pooled = self._pooled_in_any_mode(maps, regions)
        fc7 = head.features(pooled, "fc7")
        scores = head.outputs(pooled, fc7)
        # The teacher sees all of an object that the view cuts, so it would call the part a bad box.
        is_fair = best_truth(iou(view.cut, regions))[0] < _NEAR_IOU
        regions, is_fair = (x.to(maps.device, non_blocking=True) for x in (regions, is_fair))
        labelled = head_losses(scores, targets, head.delta_scales)
        taught = taught_losses(scores, lesson, regions, targets.labels, head.delta_scales)
        of_map = _unlike(self._readers["map_reader"](maps), lesson.maps)
        of_vectors = _unlike(self._readers["vector_reader"](fc7), lesson.vectors)
        features = _FEATURE_WEIGHT * (of_map + of_vectors)
        return torch.stack(
            [labelled[0] * (1 - _TEACHERS_SHARE), labelled[1], _mean(taught * is_fair), features]
        )


def taught_losses(
    scores: Scores, lesson: Lesson, regions: Tensor, labels: Tensor, delta_scales: Tensor
) -> Tensor:
    """How far each region's scores are from the teacher's, and its box if it has no label."""
    ours, theirs = ((x / _TEMPERATURE).log_softmax(1) for x in (scores.logits, lesson.logits))
    classes = functional.kl_div(ours, theirs, reduction="none", log_target=True).sum(1)
    sureness, best = lesson.logits.softmax(1)[:, 1:].max(1)
    wanted = deltas_between(
        regions, torch.where(has_area(lesson.boxes)[:, None], lesson.boxes, regions)
    )
    deltas = scores.deltas.take_along_dim(best[:, None, None] + 1, 1)[:, 0]
    boxes = box_errors(deltas / delta_scales, wanted / delta_scales) * sureness * (labels == 0)
    return classes * _TEACHERS_SHARE * _TEMPERATURE**2 + boxes * 0.5


def _unlike(predicted: Tensor, wanted: Tensor) -> Tensor:
    return _mean(1 - functional.cosine_similarity(predicted.float(), wanted.float()))


def _mean(values: Tensor) -> Tensor:
    return values.sum() / max(values.numel(), 1)  # a view may have no regions
