"""The second stage as an ONNX graph of standard operators (docs/python.md)."""

import json
from dataclasses import asdict
from typing import Any

import numpy as np

from roicli.errors import UsageError
from roicli.extras import require
from roicli.model.backbones.vgg16 import BLOCKS, CONVS, VGG16
from roicli.model.layers import same_padding
from roicli.model.spec import FCS, OUTPUT_LAYERS, POOLED_SIZE
from roicli.model.weights import Weights
from roicli.ops.boxes import MAX_LOG_GROWTH
from roicli.ops.pooling import TORCHVISION_ALIGN

_OPSET, _IR_VERSION = 17, 8


class _Graph:
    """Calling it adds a node. An input that is not a name becomes a constant."""

    def __init__(self) -> None:
        self.onnx = require("onnx", "onnx")
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def constant(self, value: Any, name: str | None = None) -> str:
        array = np.asarray(value)
        name = name or f"constant{len(self.constants)}"
        self.constants.append(
            self.onnx.numpy_helper.from_array(
                array.astype(np.float32 if array.dtype.kind == "f" else np.int64), name
            )
        )
        return name

    def __call__(
        self, operator: str, *inputs: Any, output: str | None = None, **attributes: Any
    ) -> str:
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        output = output or f"{operator}{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operator, names, [output], **attributes))
        return output

    def columns(self, tensor: str, *indices: int) -> str:
        return self("Gather", tensor, indices, axis=-1)

    def size_of(self, maps: str) -> str:
        """Width, height, width, height."""
        return self(
            "Cast", self.columns(self("Shape", maps), 3, 2, 3, 2), to=self.onnx.TensorProto.FLOAT
        )


def export_onnx(weights: Weights, mode: str) -> bytes:
    spec, g = weights.spec, _Graph()
    rule = spec.pooling.rule(mode)
    if rule not in ("pool", "crop", *TORCHVISION_ALIGN) or spec.coding.whole_cells:
        raise UsageError(
            f"pooling by {rule} for these weights has no standard ONNX operator; pool, align and "
            "crop can be exported"
        )

    def layer(name: str, values: str) -> str:
        for factor in weights.layers[name]:
            parts = [factor.float_weight(), *([] if factor.bias is None else [factor.bias.float()])]
            if factor.weight.ndim == 4:
                values = g("Conv", values, *parts, pads=same_padding(factor.weight) * 2)
            else:
                values = g("Gemm", values, *parts, transB=1)
        return values if name in OUTPUT_LAYERS else g("Relu", values)

    maps = "image"
    for name in CONVS:
        maps = layer(name, maps)
        if name in [block[-1] for block in BLOCKS[:-1]]:
            maps = g(
                "MaxPool",
                maps,
                kernel_shape=[2, 2],
                strides=[2, 2],
                ceil_mode=int(spec.preprocessing.ceil_pooling),
            )

    limit, last_pixel = g.size_of("image"), np.array([0.0, 0, 1, 1]) * spec.coding.inclusive
    if spec.coding.inclusive:  # its "one pixel" is the photo's, so it needs to know the photo
        geometry = g.constant([1.0, 1, 0, 0], "geometry")
        photo = g.columns(geometry, 2, 3, 2, 3)
        limit = g("Where", g("Greater", photo, 0.0), photo, limit)
    proposals = g("Min", g("Relu", "proposals"), limit)
    fed = (
        g("Mul", g("Sub", proposals, last_pixel), g.columns("geometry", 0, 1, 0, 1))
        if spec.coding.inclusive
        else proposals
    )
    cells = (
        g("Div", g("Mul", fed, g.size_of(maps)), g.size_of("image"))
        if spec.pooling.stretch_to_map
        else g("Div", fed, float(VGG16.stride))
    )

    hidden = g("Flatten", g("Transpose", _pool(g, rule, maps, cells), perm=[0, 2, 3, 1]))
    for name in FCS:
        hidden = layer(name, hidden)
    g("Softmax", layer("cls_score", hidden), output="scores")
    deltas = g(
        "Mul",
        g("Reshape", layer("bbox_pred", hidden), [-1, len(spec.classes), 4]),
        np.array(spec.coding.delta_scales, float),
    )
    g("Min", deltas, [np.inf, np.inf, MAX_LOG_GROWTH, MAX_LOG_GROWTH], output="deltas")
    moved = _decode(g, g("Sub", proposals, last_pixel * (1 - spec.coding.extra_width)), "deltas")
    g(
        "Add",
        g("Min", g("Relu", moved), g("Sub", limit, float(spec.coding.inclusive))),
        last_pixel,
        output="boxes",
    )
    return _serialised(g, weights, mode)


def _pool(g: _Graph, rule: str, maps: str, cells: str) -> str:
    if rule == "pool":
        return g(
            "MaxRoiPool",
            maps,
            g("Pad", cells, [0, 1, 0, 0]),
            pooled_shape=[POOLED_SIZE] * 2,
            spatial_scale=1.0,
        )
    image_index = g("Expand", 0, g("Shape", cells, end=1))

    def align(boxes: str, size: int, samples: int, aligned: bool) -> str:
        transform = "half_pixel" if aligned else "output_half_pixel"
        return g(
            "RoiAlign",
            maps,
            boxes,
            image_index,
            output_height=size,
            output_width=size,
            sampling_ratio=samples,
            coordinate_transformation_mode=transform,
        )

    if rule != "crop":
        return align(cells, POOLED_SIZE, *TORCHVISION_ALIGN[rule])
    # crop_and_resize is one-sample RoIAlign on a box half a step larger, and zero off the map.
    size, low, high = 2 * POOLED_SIZE, g.columns(cells, 0, 1), g.columns(cells, 2, 3)
    step = g("Div", g("Sub", high, low), size - 1.0)
    half = g("Mul", step, 0.5)
    sampled = align(
        g("Add", g("Concat", g("Sub", low, half), g("Add", high, half), axis=1), 0.5), size, 1, True
    )
    points = g(
        "Add",
        g("Unsqueeze", low, [1]),
        g("Mul", g("Unsqueeze", step, [1]), np.arange(size, dtype=float)[:, None]),
    )
    last = g("Sub", g.columns(g.size_of(maps), 0, 1), 1.0)
    inside = g(
        "Cast",
        g("And", g("GreaterOrEqual", points, 0.0), g("LessOrEqual", points, last)),
        to=g.onnx.TensorProto.FLOAT,
    )
    for axis, shape in enumerate(([-1, 1, 1, size], [-1, 1, size, 1])):
        sampled = g("Mul", sampled, g("Reshape", g.columns(inside, axis), shape))
    return g("MaxPool", sampled, kernel_shape=[2, 2], strides=[2, 2])


def _decode(g: _Graph, sources: str, deltas: str) -> str:
    sources = g("Unsqueeze", sources, [1])
    start = g.columns(sources, 0, 1)
    size = g("Sub", g.columns(sources, 2, 3), start)
    centre = g("Add", start, g("Mul", size, g("Add", g.columns(deltas, 0, 1), 0.5)))
    half = g("Mul", g("Mul", size, g("Exp", g.columns(deltas, 2, 3))), 0.5)
    return g("Concat", g("Sub", centre, half), g("Add", centre, half), axis=2)


def _serialised(g: _Graph, weights: Weights, mode: str) -> bytes:
    helper, spec, count = g.onnx.helper, weights.spec, len(weights.spec.classes)

    def declared(**shapes: list[int | str]) -> list[Any]:
        return [
            helper.make_tensor_value_info(name, g.onnx.TensorProto.FLOAT, shape)
            for name, shape in shapes.items()
        ]

    inputs = declared(image=[1, 3, "height", "width"], proposals=["regions", 4])
    inputs += declared(geometry=[4]) if spec.coding.inclusive else []
    outputs = declared(
        scores=["regions", count], deltas=["regions", count, 4], boxes=["regions", count, 4]
    )
    model = helper.make_model(
        helper.make_graph(g.nodes, "second_stage", inputs, outputs, g.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="roicli",
    )
    notes = {"classes": spec.classes, "preprocessing": asdict(spec.preprocessing), "pool": mode}
    helper.set_model_props(model, {name: json.dumps(value) for name, value in notes.items()})
    return bytes(model.SerializeToString())
