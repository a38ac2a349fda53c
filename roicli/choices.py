"""Names that the command line and the library share. Importing this costs nothing."""

from typing import Literal, get_args

PoolMode = Literal["pool", "align", "avg", "crop", "keras-max", "keras-resize"]
Precision = Literal["auto", "fp32", "bf16", "fp16", "int8"]
FeatureLayer = Literal["pool5", "fc6", "fc7", "mean"]

POOL_MODES: tuple[str, ...] = get_args(PoolMode)
DINOV2 = "dinov2"  # what `weights=` calls the second shipped model
BACKGROUND = "__background__"

BoxFormat = Literal[
    "xyxy", "xywh", "cxcywh", "yxyx", "xyxy-norm", "xywh-norm", "yxyx-norm",
    "yolo", "matlab", "voc", "inclusive", "edgeboxes", "rois", "mot", "class-score-xyxy",
    "class-score-yolo",
]  # fmt: skip

VOC_CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa",
    "train", "tvmonitor",
)  # fmt: skip
EVALUATION_THRESHOLD = 0.01  # the least score that counts towards mAP
REVIEW_THRESHOLD = 0.02  # the least confidence at which a finding is worth a look
