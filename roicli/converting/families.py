"""Each checkpoint family's keys and conventions. To add a family, add an entry to FAMILIES."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from roicli.model.backbones.vgg16 import CONVS, FEATURE_INDICES
from roicli.model.spec import RPN_LAYERS, BoxCoding, Pooling, Preprocessing, RpnSettings

Anchors = tuple[tuple[float, ...], ...]
AnchorRatio = float | Sequence[float]
Keys = dict[str, tuple[str, ...]]
_ALL = 10**9
_RATIOS = (0.5, 1.0, 2.0)


@dataclass(frozen=True)
class Family:
    """`keys` gives each layer's possible names; `a+b` is a layer stored as two factors.

    `objectness` says where the RPN's foreground channels are: "halves" (the second half of a
    softmax), "pairs" (each second channel) or "sigmoid". `adjust` applies a file's own notes.
    """

    container: str
    keys: Keys
    preprocessing: Preprocessing
    pool: Pooling
    coding: BoxCoding
    rpn: RpnSettings | None = None
    anchors: Callable[[Sequence[float]], Anchors] | None = None
    anchor_sizes: tuple[float, ...] = (128, 256, 512)
    objectness: str = "halves"
    rpn_delta_scale: float = 1.0
    y_first: bool = False
    flattens_channels_first: bool = True
    flipped_kernels: bool = False
    background_last: bool = False
    nms: float = 0.3
    when: Callable[[dict[str, Any]], bool] = lambda notes: True
    adjust: Callable[["Family", dict[str, Any]], "Family"] = lambda family, notes: family


def _keys(convs: Sequence[str], rpn: str, head: str) -> Keys:
    names = (*CONVS, *(RPN_LAYERS if rpn else ()), "fc6", "fc7", "cls_score", "bbox_pred")
    stored = (*convs, *rpn.split(), *head.split())
    return {name: tuple(options.split("|")) for name, options in zip(names, stored, strict=True)}


def _numbered(prefix: str) -> list[str]:
    return [f"{prefix}.{index}" for index in FEATURE_INDICES.values()]


def _pooling(mode: str, **more: Any) -> Pooling:
    return Pooling(mode, (mode,), **more)


def _centred(centre: float, shapes: list[tuple[float, float]]) -> Anchors:
    return tuple(
        (centre - w / 2, centre - h / 2, centre + w / 2, centre + h / 2) for w, h in shapes
    )


def _caffe_anchors(sizes: Sequence[float]) -> Anchors:
    """Shapes are rounded at 16 pixels and then scaled."""
    return _centred(
        8,
        [
            (w * size / 16, h * size / 16)
            for w, h in ((23, 12), (16, 16), (11, 22))
            for size in sizes
        ],
    )


def _exact_anchors(centre: float, ratios: Sequence[float]) -> Callable[[Sequence[float]], Anchors]:
    return lambda sizes: _centred(
        centre, [(size / math.sqrt(r), size * math.sqrt(r)) for r in ratios for size in sizes]
    )


def keras_anchor_shapes(ratios: Sequence[AnchorRatio]) -> list[tuple[float, ...]]:
    """Multiples of a size for width and height. A lone number is height / width at equal area."""
    return [
        tuple(ratio) if isinstance(ratio, Sequence) else (ratio**-0.5, ratio**0.5)
        for ratio in ratios
    ]


def _keras_anchors(shapes: Sequence[Sequence[float]]) -> Callable[[Sequence[float]], Anchors]:
    return lambda sizes: _centred(0, [(size * w, size * h) for size in sizes for w, h in shapes])


def _with_keras_config(family: Family, config: dict[str, Any]) -> Family:
    red, green, blue = map(float, config["img_channel_mean"])
    rules = replace(
        family.preprocessing,
        short_side=int(config["im_size"]),
        mean=(red, green, blue),
        std=(float(config["img_scaling_factor"]),) * 3,
    )
    return replace(
        family,
        preprocessing=rules,
        coding=replace(
            family.coding, delta_scales=tuple(1 / float(x) for x in config["classifier_regr_std"])
        ),
        anchors=_keras_anchors(config["anchor_box_ratios"]),
        anchor_sizes=tuple(config["anchor_box_scales"]),
        rpn_delta_scale=1 / float(config["std_scaling"]),
    )


def _with_jwyang_pooling(family: Family, notes: dict[str, Any]) -> Family:
    mode = notes.get("pooling_mode", "align")
    if mode not in ("align", "pool"):
        raise ValueError(f"its pooling mode {mode!r} is not supported, only align and pool")
    return replace(family, pool=_pooling(mode, align_variant=family.pool.align_variant))


def _with_chenyuntc_pixels(family: Family, notes: dict[str, Any]) -> Family:
    return (
        replace(family, preprocessing=_CHENYUNTC_CAFFE_PIXELS)
        if notes.get("caffe_pretrain")
        else family
    )


_CAFFE_PIXELS = Preprocessing(
    "bgr", (102.9801, 115.9465, 122.7717), (1, 1, 1), resize="opencv-linear", ceil_pooling=True
)
_FLOOR_CAFFE_PIXELS = replace(_CAFFE_PIXELS, ceil_pooling=False)
_CHENYUNTC_CAFFE_PIXELS = Preprocessing(
    "bgr", _CAFFE_PIXELS.mean[::-1], (1, 1, 1), resize="skimage-linear"
)
_PLUS_ONE = BoxCoding(inclusive=True, extra_width=1)
_FOLDED_IN = (1.0, 1.0, 1.0, 1.0)
_CAFFE_HEAD = "fc6|fc6_L+fc6_U fc7|fc7_L+fc7_U cls_score bbox_pred"
_CAFFE_RPN = "rpn_conv/3x3 rpn_cls_score rpn_bbox_pred"
_TF_KEYS = _keys(
    [f"{name[:5]}/{name}" for name in CONVS], _CAFFE_RPN, "fc6 fc7 cls_score bbox_pred"
)
_NO_MINIMUM = RpnSettings((), before_nms=6000, min_size=0)

_KERAS = Family(
    "keras",
    _keys(
        [f"block{name[4]}_conv{name[6]}" for name in CONVS],
        "rpn_conv1 rpn_out_class rpn_out_regress",
        "fc1 fc2 dense_class dense_regress",
    ),
    Preprocessing(long_side_cap=None, resize="opencv-cubic"),
    _pooling("keras-resize"),
    BoxCoding(whole_cells=True),
    RpnSettings((), before_nms=_ALL, min_size=16),
    objectness="sigmoid",
    flattens_channels_first=False,
    background_last=True,
    nms=0.5,
    when=lambda notes: notes["backend"] != "theano",
    adjust=_with_keras_config,
)
_RUOTIANLUO = Family(
    "torch",
    _keys(
        _numbered("vgg.features"),
        "rpn_net rpn_cls_score_net rpn_bbox_pred_net",
        "vgg.classifier.0 vgg.classifier.3 cls_score_net bbox_pred_net",
    ),
    _FLOOR_CAFFE_PIXELS,
    _pooling("align", align_variant="align-unaligned"),
    _PLUS_ONE,
    _NO_MINIMUM,
    _caffe_anchors,
)
_JWYANG = Family(
    "torch",
    _keys(
        _numbered("RCNN_base"),
        "RCNN_rpn.RPN_Conv RCNN_rpn.RPN_cls_score RCNN_rpn.RPN_bbox_pred",
        "RCNN_top.0 RCNN_top.3 RCNN_cls_score RCNN_bbox_pred",
    ),
    replace(_FLOOR_CAFFE_PIXELS, long_side_cap=None),
    _pooling("align", align_variant="align-corners"),
    _PLUS_ONE,
    replace(_NO_MINIMUM, nms_extra_width=1),
    _caffe_anchors,
    adjust=_with_jwyang_pooling,
)
_CHENYUNTC = Family(
    "torch",
    _keys(
        _numbered("extractor"),
        "rpn.conv1 rpn.score rpn.loc",
        "head.classifier.0 head.classifier.2|head.classifier.3 head.score head.cls_loc",
    ),
    Preprocessing(resize="skimage-linear"),
    _pooling("pool"),
    BoxCoding(),
    RpnSettings((), before_nms=6000, min_size=16, min_size_in_photo_pixels=True),
    _exact_anchors(8, _RATIOS),
    objectness="pairs",
    y_first=True,
    adjust=_with_chenyuntc_pixels,
)

FAMILIES = {
    "tf-faster-rcnn": Family(
        "tensorflow",
        {name: (f"vgg_16/{key}",) for name, (key,) in _TF_KEYS.items()},
        _CAFFE_PIXELS,
        _pooling("crop"),
        _PLUS_ONE,
        replace(_NO_MINIMUM, before_nms=_ALL),
        _caffe_anchors,
        flattens_channels_first=False,
    ),
    "keras-frcnn": _KERAS,
    "keras-frcnn-theano": replace(
        _KERAS,
        pool=_pooling("keras-max"),
        flattens_channels_first=True,
        flipped_kernels=True,  # Theano convolves; the others correlate
        when=lambda notes: notes["backend"] != "tensorflow",
    ),
    "fast-rcnn": Family(
        "caffe",
        _keys(CONVS, "", _CAFFE_HEAD),
        _CAFFE_PIXELS,
        _pooling("pool"),
        BoxCoding(_FOLDED_IN, inclusive=True),
    ),
    "py-faster-rcnn": Family(
        "caffe",
        _keys(CONVS, _CAFFE_RPN, _CAFFE_HEAD),
        _CAFFE_PIXELS,
        _pooling("pool"),
        replace(_PLUS_ONE, delta_scales=_FOLDED_IN),
        RpnSettings(
            (), before_nms=6000, nms_extra_width=1, min_size=16, min_size_in_photo_pixels=True
        ),
        _caffe_anchors,
    ),
    "ruotianluo": _RUOTIANLUO,
    "jwyang": _JWYANG,
    # Nothing in the files of these variants tells them apart, so they are only chosen by name.
    "ruotianluo-crop": replace(
        _RUOTIANLUO,
        pool=_pooling("crop"),
        rpn=replace(_NO_MINIMUM, nms_extra_width=1),
        when=lambda notes: False,
    ),
    "jwyang-1.0": replace(
        _JWYANG, pool=_pooling("align", align_variant="align-unaligned"), when=lambda notes: False
    ),
    "chenyuntc": _CHENYUNTC,
    "chenyuntc-caffe": replace(
        _CHENYUNTC, preprocessing=_CHENYUNTC_CAFFE_PIXELS, when=lambda notes: not notes
    ),
    "bubbliiiing": replace(
        _CHENYUNTC,
        preprocessing=Preprocessing(
            "rgb", (0, 0, 0), (255, 255, 255), long_side_cap=None, resize="pillow-cubic"
        ),
        pool=_pooling("pool", stretch_to_map=True),
        rpn=RpnSettings((), before_nms=3000, min_size=16),
        anchors=_exact_anchors(0, _RATIOS[::-1]),
        y_first=False,
        when=lambda notes: not notes,
    ),
}
