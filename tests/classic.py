"""The classic families, rebuilt from their published descriptions and apart from the product.

Each `save_*` writes a family's real container with random weights. Each `run_*` is its plain
forward pass, and returns proposals, logits and boxes in continuous photo pixels.
"""

import math
import pickle
import sys
import types
from pathlib import Path

import cv2
import h5py
import numpy as np
import scipy.ndimage
import slow
import torch
import torchvision
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from PIL import Image
from tiny import random_layers
from torch.nn import functional

CONVS = [
    f"conv{block}_{i + 1}" for block, count in enumerate((2, 2, 3, 3, 3), 1) for i in range(count)
]
POOL_AFTER = ("conv1_2", "conv2_2", "conv3_3", "conv4_3")
TORCH_INDEX = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)
TOP = ("rpn_conv", "rpn_score", "rpn_delta", "fc6", "fc7", "cls_score", "bbox_pred")
MEAN = np.float32([102.9801, 115.9465, 122.7717])
STDS = np.array([0.1, 0.1, 0.2, 0.2])
CAFFE_ANCHORS = [
    (-84, -40, 99, 55), (-176, -88, 191, 103), (-360, -184, 375, 199), (-56, -56, 71, 71),
    (-120, -120, 135, 135), (-248, -248, 263, 263), (-36, -80, 51, 95), (-80, -168, 95, 183),
    (-168, -344, 183, 359),
]  # fmt: skip
TORCH_NAMES = {
    "ruotianluo": (
        "vgg.features rpn_net rpn_cls_score_net rpn_bbox_pred_net vgg.classifier.0 "
        "vgg.classifier.3 cls_score_net bbox_pred_net"
    ),
    "jwyang": (
        "RCNN_base RCNN_rpn.RPN_Conv RCNN_rpn.RPN_cls_score RCNN_rpn.RPN_bbox_pred RCNN_top.0 "
        "RCNN_top.3 RCNN_cls_score RCNN_bbox_pred"
    ),
    "chenyuntc": (
        "extractor rpn.conv1 rpn.score rpn.loc head.classifier.0 head.classifier.2 head.score "
        "head.cls_loc"
    ),
}
CAFFE_NAMES = (
    "rpn_conv/3x3",
    "rpn_cls_score",
    "rpn_bbox_pred",
    "fc6",
    "fc7",
    "cls_score",
    "bbox_pred",
)
PROPOSALS = 20


def make_layers(family, channels=8, hidden=32, classes=4):
    layers = random_layers(channels, hidden, classes, anchors=9, seed=1)
    if family.startswith("keras"):
        layers["bbox_pred"] = tuple(part[4:] for part in layers["bbox_pred"])
    else:
        layers["rpn_score"] = random_layers(channels, 1, anchors=18, seed=2)["rpn_score"]
    if family not in ("chenyuntc", "bubbliiiing"):  # their pixels are about 1, the others' about 50
        layers["conv1_1"] = (layers["conv1_1"][0] / 50, layers["conv1_1"][1])
    return layers


def torch_state(family, layers):
    base, *top = TORCH_NAMES.get(family.split("-")[0], TORCH_NAMES["chenyuntc"]).split()
    names = dict(zip((*CONVS, *TOP), [f"{base}.{i}" for i in TORCH_INDEX] + top, strict=True))
    return {
        f"{key}.{part}": layers[name][i]
        for name, key in names.items()
        for i, part in enumerate(("weight", "bias"))
    }


def save_torch(family, layers):
    state = torch_state(family, layers)
    wrapped = {
        "jwyang": {"model": state, "pooling_mode": "align", "class_agnostic": False, "epoch": 7},
        "chenyuntc": {
            "model": state,
            "config": {"caffe_pretrain": False},
            "other_info": {"best_map": np.float64(0.7)},
        },
    }
    torch.save(
        wrapped.get(family.removesuffix("-1.0"), state),
        "model.pth",
        _use_new_zipfile_serialization=family == "bubbliiiing",
    )
    return "model.pth"


def _caffe_messages():
    file, kinds = (
        descriptor_pb2.FileDescriptorProto(name="caffe.proto"),
        descriptor_pb2.FieldDescriptorProto,
    )
    for name, fields in {
        "Shape": [("dim", 1, "INT64", True)],
        "Blob": [
            ("data", 5, "FLOAT", True),
            ("shape", 7, "Shape", False),
            *((f"d{i}", i, "INT32", False) for i in range(1, 5)),
        ],
        "Layer": [
            ("name", 1, "STRING", False),
            ("type", 2, "STRING", False),
            ("blobs", 7, "Blob", True),
        ],
        "OldLayer": [
            ("name", 4, "STRING", False),
            ("type", 5, "INT32", False),
            ("blobs", 6, "Blob", True),
        ],
        "Net": [
            ("name", 1, "STRING", False),
            ("layers", 2, "OldLayer", True),
            ("layer", 100, "Layer", True),
        ],
    }.items():
        message = file.message_type.add(name=name)
        for field_name, number, kind, repeated in fields:
            field = message.field.add(
                name=field_name,
                number=number,
                label=kinds.LABEL_REPEATED if repeated else kinds.LABEL_OPTIONAL,
            )
            if kind.isupper():
                field.type, field.options.packed = getattr(kinds, f"TYPE_{kind}"), repeated
            else:
                field.type, field.type_name = kinds.TYPE_MESSAGE, kind
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Net"))


def save_caffe(family, layers):
    """fast-rcnn is written the old way, and with fc6 as two factors."""
    net, old = _caffe_messages()(name="VGG"), family == "fast-rcnn"
    blobs = {
        key: layers[name] for name, key in zip((*CONVS, *TOP), (*CONVS, *CAFFE_NAMES), strict=True)
    }
    if old:
        blobs = {key: value for key, value in blobs.items() if not key.startswith("rpn")}
        left, singular, right = torch.linalg.svd(blobs.pop("fc6")[0], full_matrices=False)
        blobs |= {"fc6_L": (singular[:, None] * right,), "fc6_U": (left, layers["fc6"][1])}
    for name, tensors in (blobs | {"relu": ()}).items():
        layer = (net.layers if old else net.layer).add(name=name)
        for tensor in tensors:
            legacy = dict(zip(("d1", "d2", "d3", "d4"), (1, 1, 1, *tensor.shape)[-4:], strict=True))
            layer.blobs.add(
                data=tensor.flatten().tolist(),
                **(legacy if old else {"shape": {"dim": tensor.shape}}),
            )
    Path("model.caffemodel").write_bytes(net.SerializeToString())
    return "model.caffemodel"


def _tf_layout(pair):
    weight, bias = (part.numpy() for part in pair)
    return np.ascontiguousarray(
        weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T
    ), bias


def save_tensorflow(_, layers):
    import tensorflow as tf

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        feed = {}
        for name, key in zip(
            (*CONVS, *TOP), (*(f"{n[:5]}/{n}" for n in CONVS), *CAFFE_NAMES), strict=True
        ):
            for part, value in zip(("weights", "biases"), _tf_layout(layers[name]), strict=True):
                feed[holder := tf.compat.v1.placeholder(tf.float32, value.shape)] = value
                tf.compat.v1.Variable(holder, name=f"vgg_16/{key}/{part}")
        (
            tf.compat.v1.Variable([0.0], name="vgg_16/fc7/biases/Momentum"),
            tf.compat.v1.Variable(0.001),
        )
        session.run(tf.compat.v1.global_variables_initializer(), feed)
        return tf.compat.v1.train.Saver().save(session, "./model.ckpt", write_meta_graph=False)


def save_keras(family, layers):
    names = [f"block{n[4]}_conv{n[6]}" for n in CONVS] + [
        "rpn_conv1",
        "rpn_out_class",
        "rpn_out_regress",
    ]
    names += ["time_distributed_9", "time_distributed_11", "dense_class_4", "dense_regress_4"]
    with h5py.File("model.hdf5", "w") as file:
        file.attrs["backend"] = np.bytes_("theano" if "theano" in family else "tensorflow")
        file.attrs["layer_names"] = np.array(["time_distributed_8", *names], "S")
        file.create_group("time_distributed_8").attrs["weight_names"] = []
        for name, key in zip((*CONVS, *TOP), names, strict=True):
            group, parts = file.create_group(key), (f"{key}/kernel:0", f"{key}/bias:0")
            group.attrs["weight_names"] = np.array(parts, "S")
            group[parts[0]], group[parts[1]] = _tf_layout(layers[name])
    module = sys.modules["keras_frcnn_config"] = types.ModuleType("keras_frcnn_config")
    module.Config = type("Config", (), {"__module__": module.__name__})
    config = module.Config()
    config.__dict__ = {
        "im_size": 422,
        "anchor_box_scales": [32, 64, 128],
        "class_mapping": {"owl": 1, "fox": 0, "bg": 3, "elk": 2},
    }
    Path("config.pickle").write_bytes(pickle.dumps(config, 0))
    del sys.modules[module.__name__]
    return "model.hdf5"


def _propose(anchors, scores, deltas, map_width, limits, extra, least, top, nms_extra):
    """`scores` is (cells, 9) and `deltas` (cells, 9, 4)."""
    boxes, kept_scores = [], []
    for flat in np.argsort(-scores.ravel(), kind="stable"):
        cell, a = divmod(flat, 9)
        shift = (16 * (cell % map_width), 16 * (cell // map_width)) * 2
        box = slow.clip(
            slow.decode(np.add(anchors[a], shift), deltas[cell, a].tolist(), extra), *limits
        )
        if min(box[2] - box[0], box[3] - box[1]) + extra >= least and len(boxes) < top:
            boxes.append(box), kept_scores.append(scores[cell, a])
    return np.array(boxes)[slow.nms(boxes, kept_scores, 0.7, nms_extra, PROPOSALS)]


def _decode_all(rois, deltas, extra, width, height):
    return np.array(
        [
            [slow.clip(slow.decode(roi, d, extra), width, height) for d in row]
            for roi, row in zip(rois, deltas, strict=True)
        ]
    )


def _caffe_input(rgb, cap=1000):
    zoom = min(600 / min(rgb.shape[:2]), cap / max(rgb.shape[:2]))
    return cv2.resize(rgb[..., ::-1].astype(np.float32) - MEAN, None, fx=zoom, fy=zoom), zoom


def _torch_stages(layers, pixels, ceil):
    maps = torch.from_numpy(np.float32(pixels)).permute(2, 0, 1)[None]
    for name in CONVS:
        maps = functional.conv2d(maps, *layers[name], padding=1).relu()
        maps = functional.max_pool2d(maps, 2, ceil_mode=ceil) if name in POOL_AFTER else maps
    hidden = functional.conv2d(maps, *layers["rpn_conv"], padding=1).relu()
    scores, deltas = (functional.conv2d(hidden, *layers[name])[0].flatten(1).T for name in TOP[1:3])

    def head(pooled):
        fc6 = functional.linear(
            torch.as_tensor(np.array(pooled)).float().flatten(1), *layers["fc6"]
        ).relu()
        fc7 = functional.linear(fc6, *layers["fc7"]).relu()
        logits, moves = (functional.linear(fc7, *layers[name]).numpy() for name in TOP[5:])
        return logits, moves.reshape(len(logits), -1, 4)

    return maps, scores, deltas.reshape(-1, 9, 4).numpy(), head


def run_caffe_style(family, layers, rgb, boxes):
    height, width = rgb.shape[:2]
    pixels, zoom = _caffe_input(rgb, math.inf if family.startswith("jwyang") else 1000)
    is_caffe = family.endswith("rcnn")
    maps, scores, deltas, head = _torch_stages(layers, pixels, ceil=is_caffe)
    limits, least = (pixels.shape[1] - 1, pixels.shape[0] - 1), 16 * zoom * is_caffe
    objectness = scores.reshape(-1, 2, 9).softmax(1)[:, 1].numpy()
    proposals = _propose(
        CAFFE_ANCHORS,
        objectness,
        deltas,
        maps.shape[3],
        limits,
        1,
        least,
        6000,
        family != "ruotianluo",
    )
    rois = boxes - [0, 0, 1, 1]
    scaled = [torch.tensor(rois * zoom).float()]
    if family == "jwyang":
        logits, moves = head([slow.corner_align(maps[0].numpy(), roi * zoom / 16) for roi in rois])
    elif family == "ruotianluo-crop":
        logits, moves = head([slow.crop(maps[0].numpy(), roi * zoom / 16) for roi in rois])
    else:
        logits, moves = head(
            (torchvision.ops.roi_pool if is_caffe else torchvision.ops.roi_align)(
                maps, scaled, 7, 1 / 16
            ).numpy()
        )
    decoded = _decode_all(
        rois, moves * (1 if is_caffe else STDS), family != "fast-rcnn", width - 1, height - 1
    )
    return proposals / zoom + [0, 0, 1, 1], logits, decoded + np.array([0, 0, 1, 1])


def run_chainer_style(family, layers, rgb, boxes):
    height, width = rgb.shape[:2]
    shapes = [(size / r**0.5, size * r**0.5) for r in (0.5, 1, 2) for size in (128, 256, 512)]
    if family.startswith("chenyuntc"):
        zoom = min(600 / min(height, width), 1000 / max(height, width))
        pixels = scipy.ndimage.zoom(
            rgb / 255, (zoom, zoom, 1), order=1, mode="mirror", grid_mode=True
        )
        if family == "chenyuntc-caffe":
            pixels = pixels[..., ::-1] * 255 - (122.7717, 115.9465, 102.9801)
        else:
            pixels = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
        order = [1, 0, 3, 2]
        anchors, least, top = (
            [(8 - w / 2, 8 - h / 2, 8 + w / 2, 8 + h / 2) for w, h in shapes],
            16 * zoom,
            6000,
        )
    else:
        pixels = (
            np.asarray(
                Image.fromarray(rgb).resize(
                    (int(600 / height * width), 600), Image.Resampling.BICUBIC
                )
            )
            / 255
        )
        anchors, least, top, order = (
            [(-h / 2, -w / 2, h / 2, w / 2) for w, h in shapes],
            16,
            3000,
            [0, 1, 2, 3],
        )
    maps, scores, deltas, head = _torch_stages(layers, pixels, ceil=False)
    size, scale = pixels.shape[1::-1], np.tile(np.divide(pixels.shape[1::-1], (width, height)), 2)
    objectness = scores.reshape(-1, 9, 2).softmax(2)[..., 1].numpy()
    proposals = _propose(
        anchors, objectness, deltas[..., order], maps.shape[3], size, 0, least, top, 0
    )
    cell = 16 if family != "bubbliiiing" else np.tile(np.divide(size, maps.shape[:1:-1]), 2)
    logits, moves = head(
        torchvision.ops.roi_pool(maps, [torch.tensor(boxes * scale / cell).float()], 7).numpy()
    )
    return proposals / scale, logits, _decode_all(boxes, moves[..., order] * STDS, 0, width, height)


def _tf_stages(layers, pixels, padding, flip=False):
    import tensorflow as tf

    def apply(name, values):
        weight, bias = _tf_layout(layers[name])
        if weight.ndim == 2:
            return values @ tf.constant(weight) + bias
        return tf.nn.conv2d(values, weight[::-1, ::-1] if flip else weight, 1, "SAME") + bias

    maps = tf.constant(pixels[None], tf.float32)
    for name in CONVS:
        maps = tf.nn.relu(apply(name, maps))
        maps = tf.nn.max_pool2d(maps, 2, 2, padding) if name in POOL_AFTER else maps
    hidden = tf.nn.relu(apply("rpn_conv", maps))

    def head(pooled):
        fc7 = tf.nn.relu(
            apply("fc7", tf.nn.relu(apply("fc6", tf.reshape(pooled, (len(pooled), -1)))))
        )
        return apply("cls_score", fc7).numpy(), apply("bbox_pred", fc7).numpy().reshape(
            len(pooled), -1, 4
        )

    return (
        tf,
        maps,
        apply("rpn_score", hidden),
        apply("rpn_delta", hidden).numpy().reshape(-1, 9, 4),
        head,
    )


def run_tensorflow(_, layers, rgb, boxes):
    pixels, zoom = _caffe_input(rgb)
    tf, maps, scores, deltas, head = _tf_stages(layers, pixels, "SAME")
    objectness = tf.nn.softmax(tf.reshape(scores, (-1, 2, 9)), 1)[:, 1].numpy()
    limits = (pixels.shape[1] - 1, pixels.shape[0] - 1)
    proposals = _propose(
        CAFFE_ANCHORS, objectness, deltas, maps.shape[2], limits, 1, 0, math.inf, 0
    )
    rois = boxes - [0, 0, 1, 1]
    normalised = (rois * zoom)[:, [1, 0, 3, 2]] / np.tile(16 * (np.array(maps.shape[1:3]) - 1), 2)
    logits, moves = head(
        tf.nn.max_pool2d(
            tf.image.crop_and_resize(maps, normalised, [0] * len(rois), (14, 14)), 2, 2, "SAME"
        )
    )
    decoded = _decode_all(rois, moves * STDS, 1, rgb.shape[1] - 1, rgb.shape[0] - 1)
    return proposals / zoom + [0, 0, 1, 1], logits, decoded + np.array([0, 0, 1, 1])


def run_keras(family, layers, rgb, boxes):
    height, width = rgb.shape[:2]
    zoom, theano = 422 / height, "theano" in family
    pixels = cv2.resize(rgb, (int(zoom * width), 422), interpolation=cv2.INTER_CUBIC) - np.float32(
        [103.939, 116.779, 123.68]
    )
    tf, maps, scores, deltas, head = _tf_stages(layers, pixels, "VALID", flip=theano)

    def in_cells(box, least=1):
        x, y, w, h = (
            round(box[0]),
            round(box[1]),
            max(round(box[2] - box[0]), least),
            max(round(box[3] - box[1]), least),
        )
        return [x, y, x + w, y + h]

    found, found_scores, (_, rows, columns, _) = [], [], maps.shape
    shapes = [
        (size * w / 16, size * h / 16)
        for size in (32, 64, 128)
        for w, h in ((1, 1), (1, 2), (2, 1))
    ]
    for (y, x, a), score in np.ndenumerate(scores[0].numpy()):
        w, h = shapes[a]
        box = slow.clip(
            in_cells(
                slow.decode(
                    (x - w / 2, y - h / 2, x + w / 2, y + h / 2), deltas[y * columns + x, a] / 4
                )
            ),
            columns - 1,
            rows - 1,
        )
        if box[2] > box[0] and box[3] > box[1]:
            found.append(box), found_scores.append(score)
    proposals = np.array(found)[slow.nms(found, found_scores, 0.7, limit=PROPOSALS)] * 16 / zoom

    rois = [in_cells(box * zoom / 16) for box in boxes]
    if theano:
        pooled = np.float32(
            [slow.keras_max(maps[0].numpy().transpose(2, 0, 1), roi) for roi in rois]
        )
    else:
        pooled = tf.concat(
            [
                tf.compat.v1.image.resize_images(maps[:, y:y2, x:x2], (7, 7))
                for x, y, x2, y2 in rois
            ],
            0,
        )
    logits, moves = head(pooled)
    decoded = [
        [
            slow.clip(
                np.array(in_cells(slow.decode(roi, move / (8, 8, 4, 4)), 0)) * 16 / zoom,
                width,
                height,
            )
            for move in (np.zeros(4), *row)
        ]
        for roi, row in zip(rois, moves, strict=True)
    ]
    return proposals, logits[:, [3, 0, 1, 2]], np.array(decoded)


FAMILIES = {
    "tf-faster-rcnn": (save_tensorflow, run_tensorflow),
    "keras-frcnn": (save_keras, run_keras),
    "keras-frcnn-theano": (save_keras, run_keras),
    "fast-rcnn": (save_caffe, run_caffe_style),
    "py-faster-rcnn": (save_caffe, run_caffe_style),
    "ruotianluo": (save_torch, run_caffe_style),
    "jwyang": (save_torch, run_caffe_style),
    "chenyuntc": (save_torch, run_chainer_style),
    "bubbliiiing": (save_torch, run_chainer_style),
    "ruotianluo-crop": (save_torch, run_caffe_style),
    "jwyang-1.0": (save_torch, run_caffe_style),
    "chenyuntc-caffe": (save_torch, run_chainer_style),
}
NOT_TOLD_BY_KEYS = ("bubbliiiing", "ruotianluo-crop", "jwyang-1.0", "chenyuntc-caffe")
