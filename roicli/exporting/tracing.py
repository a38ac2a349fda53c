"""From a module to an ONNX file, by torch's exporter. `export` runs this as a program."""

import gc
import os
import pickle
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxscript
import torch

from roicli.exporting.graphs import PRODUCER, Graph
from roicli.ops.native import operators

_OPSET = 18
_IR_VERSION = 8  # the oldest that has this opset, so that old runtimes open the file
_EXAMPLE_SIZES: dict[int | str, int] = {"height": 211, "width": 333, "regions": 5}


@torch.no_grad()
def trace(graph: Graph, metadata: Mapping[str, str]) -> bytes:
    examples = tuple(
        torch.ones(
            [_EXAMPLE_SIZES.get(side) or int(side) for side in given.shape], dtype=given.dtype
        )
        for given in graph.inputs.values()
    )
    free_sizes = tuple(
        {
            axis: torch.export.Dim.DYNAMIC
            for axis, side in enumerate(given.shape)
            if isinstance(side, str)
        }
        for given in graph.inputs.values()
    )
    program = torch.onnx.export(
        graph.eval(), examples, dynamo=True, dynamic_shapes=free_sizes, opset_version=_OPSET,
        input_names=list(graph.inputs), output_names=list(graph.outputs),
        custom_translation_table=_translations(onnxscript.opset18),
    )  # fmt: skip
    assert program is not None
    return _serialised(program.model_proto, graph, metadata)


def _translations(op: Any) -> dict[Any, Callable[..., Any]]:
    """The operators that the exporter lacks, or has only in a form that does not serve."""
    kernels = operators(differentiable=True)  # the package also tells the tracer their shapes
    single = onnx.TensorProto.FLOAT

    def roi_pool(maps: Any, rois: Any, scale: float, height: int, width: int) -> tuple[Any, Any]:
        pooled = op.MaxRoiPool(maps, rois, pooled_shape=(height, width), spatial_scale=scale)
        return pooled, op.Identity(pooled)  # where each maximum was, which only gradients read

    def nms(boxes: Any, scores: Any, threshold: float) -> Any:
        boxes, scores = op.Cast(boxes, to=single), op.Cast(scores, to=single)  # it has no float64
        kept = op.NonMaxSuppression(
            op.Unsqueeze(boxes, [0]), op.Unsqueeze(scores, [0, 1]), op.Shape(scores), [threshold]
        )
        return op.Gather(kept, 2, axis=1)  # rows are [image, class, box]

    def stable_sort(values: Any, *, stable: bool, dim: int = -1, descending: bool = False) -> Any:
        """Of a vector. TopK keeps ties in their order, but takes no booleans."""
        keys = op.Cast(values, to=single)
        _, order = op.TopK(keys, op.Shape(values), axis=dim, largest=descending)
        return op.Gather(values, order), order

    return {
        kernels.roi_pool.default: roi_pool,
        kernels.nms.default: nms,
        torch.ops.aten.sort.stable: stable_sort,
    }


def _serialised(model: Any, graph: Graph, metadata: Mapping[str, str]) -> bytes:
    """The traced model with our names, and without the tracer's notes, which hold local paths."""
    body = model.graph
    for part in (body, *body.node, *body.input, *body.output, *body.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    body.ClearField("value_info")
    shapes = {name: given.shape for name, given in graph.inputs.items()} | graph.outputs
    for value in (*body.input, *body.output):
        element = value.type.tensor_type.elem_type
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(element, shapes[value.name]))
    for name, given in graph.inputs.items():
        if given.default:
            default = np.array(given.default, np.float32)
            body.initializer.append(onnx.numpy_helper.from_array(default, name))
    body.name, model.ir_version, model.producer_name = graph.name, _IR_VERSION, PRODUCER
    model.ClearField("producer_version")
    onnx.helper.set_model_props(model, dict(metadata))
    return bytes(model.SerializeToString())


if __name__ == "__main__":
    gc.disable()  # tracing makes millions of objects, and this process ends with it
    Path(sys.argv[1]).write_bytes(trace(*pickle.load(sys.stdin.buffer)))
    os._exit(0)  # unloading them would add a tenth
