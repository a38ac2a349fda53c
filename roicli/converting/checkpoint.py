"""Rearranges a family's tensors into roicli's one layout."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from roicli.choices import BACKGROUND, VOC_CLASSES
from roicli.converting.containers import Container, open_container
from roicli.converting.families import FAMILIES, AnchorRatio, Family, keras_anchor_shapes
from roicli.errors import InputError, UsageError
from roicli.model.backbones.vgg16 import channels_last_columns
from roicli.model.shapes import ShapeCheck
from roicli.model.spec import Spec
from roicli.model.storage import check_shapes
from roicli.model.weights import Factor, Layer, Weights
from roicli.reading.pickles import read_plain_pickle
from roicli.reporting import note

_COCO_ANCHOR_SIZES = (64, 128, 256, 512)


def convert_checkpoint(
    path: Path,
    family_name: str | None,
    class_names: Sequence[str] | None,
    config: Path,
    anchor_sizes: Sequence[float] | None,
    anchor_ratios: Sequence[AnchorRatio] | None,
) -> Weights:
    container = open_container(path)
    family_name = _choose_family(container, family_name, path)
    family, notes = FAMILIES[family_name], container.notes
    if container.kind == "keras":
        notes = notes | _keras_config(config, class_names, anchor_ratios)
    elif anchor_ratios:
        raise UsageError(f"`anchor_ratios=` is for keras-frcnn; {family_name} has 0.5, 1 and 2")
    try:
        family = family.adjust(family, notes)
        layers = _take_layers(container.tensors, family)
        classes = _classes(
            class_names or _mapped_classes(notes), len(layers["cls_score"][0].weight)
        )
        rpn = family.rpn
        if rpn and family.anchors:
            count = len(layers["rpn_delta"][0].weight) // 4
            sizes = anchor_sizes or (
                _COCO_ANCHOR_SIZES
                if count == 4 * len(family.anchors([1])) and container.kind != "keras"
                else family.anchor_sizes
            )
            rpn = replace(rpn, anchors=family.anchors(sizes))
            if count != len(rpn.anchors):
                raise ValueError(
                    f"{family.keys['rpn_delta'][0]} has {count} anchors, not {len(rpn.anchors)}; "
                    "see `anchor_sizes=`"
                )
        spec = Spec(classes, (), family.preprocessing, family.pool, family.coding, rpn, family.nms)
        weights = Weights(spec, _rearranged(layers, family, len(classes)))
        shown_as = {name: options[0] for name, options in family.keys.items()}
        check_shapes(spec, ShapeCheck(weights.layers, shown_as))
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} as {family_name}: {error}") from error
    note(f"read as {family_name}")
    return weights.with_history(step="convert", family=family_name)


def _choose_family(container: Container, name: str | None, path: Path) -> str:
    if name:
        if name not in FAMILIES:
            raise UsageError(f"`family={name!r}`: expected one of {', '.join(FAMILIES)}")
        if FAMILIES[name].container != container.kind:
            raise UsageError(
                f"{path} is a {container.kind} file, but {name} saves {FAMILIES[name].container} "
                "files"
            )
        return name
    stored = {key.rpartition(".")[0] for key in container.tensors}

    def fit(family: Family) -> tuple[int, int]:
        found = sum(
            any(option.split("+")[0] in stored for option in options)
            for options in family.keys.values()
        )
        return found, -len(family.keys)

    fits = {
        name: fit(f)
        for name, f in FAMILIES.items()
        if f.container == container.kind and f.when(container.notes)
    }
    best = [name for name, value in fits.items() if value == max(fits.values()) and value[0]]
    if not best:
        raise UsageError(
            f"{path}: keys such as {min(stored, default='none')} belong to no known family: "
            f"{', '.join(FAMILIES)}"
        )
    if len(best) > 1:
        raise UsageError(
            f"{path}: its keys fit {' and '.join(best)}, whose conventions differ; choose with "
            "`family=`"
        )
    return best[0]


def _keras_config(
    path: Path, class_names: Sequence[str] | None, ratios: Sequence[AnchorRatio] | None
) -> dict[str, Any]:
    defaults = {
        "im_size": 600, "img_channel_mean": (103.939, 116.779, 123.68), "img_scaling_factor": 1,
        "classifier_regr_std": (8, 8, 4, 4), "std_scaling": 4,
        "anchor_box_scales": (128, 256, 512),
    }  # fmt: skip
    given = {"anchor_box_ratios": keras_anchor_shapes(ratios)} if ratios else {}
    if not path.is_file():
        # Classes are numbered as they were met, and forks differ in their anchors' shapes.
        if not (class_names and ratios):
            raise UsageError(
                f"{path} is missing, and it holds the classes' order and the anchors' shapes; pass "
                "`config=`, or `class_names=` and `anchor_ratios=` (config.py's anchor_box_ratios, "
                "such as 1:1,1:2,2:1)"
            )
        note(f"no {path.name}: assuming a short side of 600")
        return defaults | given
    try:
        config = read_plain_pickle(path)
    except InputError as error:
        raise UsageError(str(error)) from error
    if not isinstance(config, dict):
        raise UsageError(f"{path}: not keras-frcnn's config")
    return defaults | {"anchor_box_ratios": ((1, 1), (1, 2), (2, 1))} | config | given


def _mapped_classes(notes: dict[str, Any]) -> list[str] | None:
    mapping = dict(notes.get("class_mapping") or {})
    return [str(name) for name in sorted(mapping, key=mapping.__getitem__) if name != "bg"] or None


def _classes(names: Sequence[str] | None, count: int) -> tuple[str, ...]:
    if names is None:
        if count != len(VOC_CLASSES) + 1:
            note(
                f"the {count - 1} classes are called class1, class2 and so on; `class_names=` "
                "gives them names"
            )
            return (BACKGROUND, *(f"class{number}" for number in range(1, count)))
        note("21 classes: taken to be PASCAL VOC's; `class_names=` gives other names")
        names = VOC_CLASSES
    if len(names) == count:
        names = [name for name in names if name.strip("_").lower() not in ("background", "bg")]
    if not len(set(names)) == len(names) == count - 1:
        raise ValueError(
            f"it has {count - 1} classes besides the background, but {len(set(names))} distinct "
            "names were given"
        )
    return (BACKGROUND, *names)


def _take_layers(tensors: dict[str, Tensor], family: Family) -> dict[str, Layer]:
    left = dict(tensors)

    def take(key: str, dimensions: int) -> Tensor:
        if key not in left:
            raise ValueError(f"{key} is missing")
        if left[key].ndim != dimensions:
            raise ValueError(f"{key} has shape {tuple(left[key].shape)}")
        if not left[key].isfinite().all():
            raise ValueError(f"{key} holds values that are not finite")
        return left.pop(key)

    layers = {}
    for name, options in family.keys.items():
        keys = next(
            (option for option in options if f"{option.split('+')[0]}.weight" in left), options[0]
        ).split("+")
        dimensions = 4 if name.startswith(("conv", "rpn")) else 2
        layers[name] = tuple(
            Factor(
                take(f"{key}.weight", dimensions),
                take(f"{key}.bias", 1) if key == keys[-1] else None,
            )
            for key in keys
        )
        if (bias := layers[name][-1].bias) is not None and len(bias) != len(
            layers[name][-1].weight
        ):
            raise ValueError(
                f"{keys[-1]} has {len(layers[name][-1].weight)} rows but a bias of {len(bias)}"
            )
    if left:
        raise ValueError(f"unexpected tensors: {', '.join(sorted(left)[:6])}")
    return layers


def _rearranged(layers: dict[str, Layer], family: Family, class_count: int) -> dict[str, Layer]:
    def change_rows(name: str, change: Callable[[Tensor], Tensor]) -> None:
        (factor,) = layers[name]
        assert factor.bias is not None
        try:
            layers[name] = (Factor(change(factor.weight), change(factor.bias)),)
        except RuntimeError:
            raise ValueError(
                f"{family.keys[name][0]} has shape {tuple(factor.weight.shape)}"
            ) from None

    def xy_first(rows: Tensor) -> Tensor:
        return rows.unflatten(0, (-1, 2)).flip(1).flatten(0, 1) if family.y_first else rows

    if family.flipped_kernels:
        for name, (factor, *_) in layers.items():
            if factor.weight.ndim == 4:
                layers[name] = (replace(factor, weight=factor.weight.flip(2, 3)),)
    first, *rest = layers["fc6"]
    if family.flattens_channels_first and first.weight.shape[1] % 49 == 0:
        layers["fc6"] = (replace(first, weight=channels_last_columns(first.weight)), *rest)
    if family.background_last:  # and it has no deltas
        change_rows("cls_score", lambda rows: rows.roll(1, 0))
        change_rows("bbox_pred", lambda rows: torch.cat([torch.zeros_like(rows[:4]), rows]))
    if len(layers["bbox_pred"][0].weight) == 4:  # one regressor for all classes
        change_rows("bbox_pred", lambda rows: torch.cat([rows] * class_count))
    change_rows("bbox_pred", xy_first)
    if family.rpn:
        change_rows("rpn_delta", lambda rows: xy_first(rows) * family.rpn_delta_scale)
        # A softmax over two logits is the sigmoid of their difference.
        if family.objectness == "halves":
            change_rows("rpn_score", lambda rows: rows.unflatten(0, (2, -1)).diff(dim=0)[0])
        elif family.objectness == "pairs":
            change_rows("rpn_score", lambda rows: rows.unflatten(0, (-1, 2)).diff(dim=1)[:, 0])
    return layers
