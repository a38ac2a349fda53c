"""The classic second stage in other runtimes, each in its own process.

On a CPU they are given a ready tensor and skip decoding and NMS; roicli's times include all that.
Weights are random, which no runtime's speed depends on.
"""

import json
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from PIL import Image
from torch import nn

from benchmarks.measure import ms_per_call
from benchmarks.training import in_torchvision
from benchmarks.work import HEIGHT, WIDTH, make_boxes

Figures = dict[str, float]
CORES = torch.get_num_threads()


class Classic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        vgg = torchvision.models.vgg16()
        self.extractor = vgg.features[:-1]
        self.classifier = nn.Sequential(*(vgg.classifier[index] for index in (0, 1, 3, 4)))
        self.score, self.cls_loc = nn.Linear(4096, 21), nn.Linear(4096, 84)
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):  # equal biases would be merged, and slow ONNX Runtime's int8
                nn.init.uniform_(parameter, 0, 0.01)
        self.eval().requires_grad_(False)

    def forward(self, image: torch.Tensor, rois: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        pooled = torchvision.ops.roi_pool(self.extractor(image), rois, (7, 7), 1 / 16)
        fc7 = self.classifier(pooled.flatten(1))
        return self.score(fc7).softmax(1), self.cls_loc(fc7)


def _inputs(folder: Path, count: int = 300) -> dict[str, np.ndarray]:
    pixels = np.asarray(Image.open(min((folder / "photos").iterdir())), np.float32)
    assert pixels.shape[:2] == (HEIGHT, WIDTH)
    image = np.ascontiguousarray((pixels - 115).transpose(2, 0, 1)[None] / 58)
    return {"image": image, "rois": np.pad(make_boxes(count), ((0, 0), (1, 0))).astype(np.float32)}


def checkpoint(folder: Path) -> Figures:
    """The same network as a chenyuntc checkpoint, for `roicli convert`."""
    state = {
        (key if key.startswith("extractor") else f"head.{key}"): value
        for key, value in Classic().state_dict().items()
    }
    for name, layer in {
        "conv1": nn.Conv2d(512, 512, 3),
        "score": nn.Conv2d(512, 18, 1),
        "loc": nn.Conv2d(512, 36, 1),
    }.items():
        state |= layer.state_dict(prefix=f"rpn.{name}.")
    torch.save(state, folder / "classic.pth")
    return {}


def plain(folder: Path) -> Figures:
    model, figures = Classic(), {}
    for count in (300, 2000):
        tensors = [torch.from_numpy(array) for array in _inputs(folder, count).values()]
        figures[f"torchvision fp32, {count} boxes"] = ms_per_call(
            lambda given=tensors: model(*given), 2
        )
    return figures


def plain_training(folder: Path) -> Figures:
    return in_torchvision(folder / "labelled" / "labels.json")


def plain_cuda(folder: Path) -> Figures:
    """Autocast fp16 and channels last, on the directory, with JPEGs decoded on threads."""
    torch.backends.cudnn.benchmark = True
    model = Classic().to("cuda", memory_format=torch.channels_last)  # type: ignore[call-overload]
    photos, rois = (
        sorted((folder / "photos").iterdir()),
        torch.from_numpy(_inputs(folder)["rois"]).cuda(),
    )

    def whole_directory() -> None:
        with ThreadPoolExecutor(min(CORES, 8)) as pool, torch.autocast("cuda", torch.float16):
            for pixels in pool.map(
                lambda path: torch.from_numpy(np.array(Image.open(path))), photos
            ):
                image = (pixels.cuda()[None].permute(0, 3, 1, 2).float() - 115) / 58
                [output.cpu() for output in model(image, rois)]

    return {"torchvision fp16, 300 boxes": ms_per_call(whole_directory, 1) / len(photos)}


def _onnx_file(folder: Path) -> str:
    """Written node by node, because torch's exporter cannot translate `roi_pool`."""
    import onnx
    from onnx import helper

    model, nodes = Classic(), []

    def add(operator: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(
            helper.make_node(operator, inputs, [name := f"n{len(nodes)}"], name, **attributes)
        )
        return name

    def through(values: str, *names: str) -> str:
        for name in names:
            layer, parameters = model.get_submodule(name), (f"{name}.weight", f"{name}.bias")
            if isinstance(layer, nn.Conv2d):
                values = add("Conv", values, *parameters, pads=[1] * 4, kernel_shape=[3, 3])
            elif isinstance(layer, nn.Linear):
                values = add("Gemm", values, *parameters, transB=1)
            elif isinstance(layer, nn.MaxPool2d):
                values = add("MaxPool", values, kernel_shape=[2, 2], strides=[2, 2])
            else:
                values = add("Relu", values)
        return values

    def declared(shapes: dict[str, tuple[int, ...]]) -> list[Any]:
        return [
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
            for name, shape in shapes.items()
        ]

    maps = through("image", *(f"extractor.{index}" for index in range(len(model.extractor))))
    pooled = add("MaxRoiPool", maps, "rois", pooled_shape=[7, 7], spatial_scale=1 / 16)
    fc7 = through(add("Flatten", pooled), *(f"classifier.{index}" for index in range(4)))
    outputs = {add("Softmax", through(fc7, "score")): (300, 21), through(fc7, "cls_loc"): (300, 84)}
    inputs = {name: array.shape for name, array in _inputs(folder).items()}
    tensors = [
        onnx.numpy_helper.from_array(value.numpy(), key)
        for key, value in model.state_dict().items()
    ]
    graph = helper.make_graph(nodes, "classic", declared(inputs), declared(outputs), tensors)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8),
        folder / "classic.onnx",
    )
    return str(folder / "classic.onnx")


def best_of_both(start: Callable[[bool], Callable[[], object]]) -> float:
    """All cores on one image, or one image on each core: whichever is quicker."""
    return min(ms_per_call(start(False), 4), ms_per_call(start(True), 3, CORES))


def in_onnx_runtime(path: str, feed: dict[str, np.ndarray]) -> float:
    import onnxruntime

    def start(per_core: bool) -> Callable[[], object]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1 if per_core else CORES
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return lambda: session.run(None, feed)

    return best_of_both(start)


def onnx_runtime(folder: Path) -> Figures:
    from onnxruntime import quantization

    feed, exact = _inputs(folder), _onnx_file(folder)
    prepared, quantised = str(folder / "prepared.onnx"), str(folder / "int8.onnx")

    class OnePhoto(quantization.CalibrationDataReader):
        feeds = iter([feed])

        def get_next(self) -> Any:
            return next(self.feeds, None)

    quantization.quant_pre_process(exact, prepared, skip_symbolic_shape=True)
    quantization.quantize_static(
        prepared,
        quantised,
        OnePhoto(),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    return {
        "ONNX Runtime fp32": in_onnx_runtime(exact, feed),
        "ONNX Runtime int8": in_onnx_runtime(quantised, feed),
    }


def in_open_vino(path: str, feed: dict[str, np.ndarray], transformer: bool = False) -> Figures:
    import nncf
    import openvino

    core = openvino.Core()
    if os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2":  # it would still choose bf16, and fail
        core.set_property("CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    exact, kind = core.read_model(path), nncf.ModelType.TRANSFORMER if transformer else None

    def timed(model: Any) -> float:
        def start(per_core: bool) -> Callable[[], object]:
            hints = (
                {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": str(CORES)}
                if per_core
                else {"PERFORMANCE_HINT": "LATENCY"}
            )
            compiled, own = core.compile_model(model, "CPU", hints), threading.local()

            def infer() -> object:
                own.request = getattr(own, "request", None) or compiled.create_infer_request()
                own.request.start_async(feed, share_inputs=True)
                return own.request.wait()

            return infer

        return best_of_both(start)

    return {
        "OpenVINO float (bf16 where native)": timed(exact),
        "OpenVINO int8": timed(
            nncf.quantize(exact, nncf.Dataset([feed]), subset_size=1, model_type=kind)
        ),
    }


def open_vino(folder: Path) -> Figures:
    return in_open_vino(_onnx_file(folder), _inputs(folder))


def dinov2_backbone(folder: Path) -> Figures:
    """DINOv2 small alone, at the size at which roicli runs it, with no RPN and no head."""
    import onnx
    import timm
    from onnxruntime import quantization

    name, image = "vit_small_patch14_reg4_dinov2.lvd142m", torch.randn(1, 3, 448, 602)
    model = timm.create_model(name, pretrained=True, img_size=image.shape[2:])
    model.eval().requires_grad_(False)
    exact, quantised = str(folder / "dinov2.onnx"), str(folder / "dinov2-int8.onnx")
    torch.onnx.export(model, (image,), exact, input_names=["image"], external_data=False)
    graph = onnx.load(exact)
    del graph.graph.value_info[:]  # the quantiser infers shapes again, and stops at the old ones
    quantization.quantize_dynamic(graph, quantised, op_types_to_quantize=["MatMul"])

    def in_timm(dtype: torch.dtype) -> float:
        def start(per_core: bool) -> Callable[[], object]:
            torch.set_num_threads(1 if per_core else CORES)
            return lambda: model(image.to(dtype))

        model.to(dtype)
        return best_of_both(start)

    feed = {"image": image.numpy()}
    return {
        "timm fp32": in_timm(torch.float32),
        "timm bf16": in_timm(torch.bfloat16),
        "ONNX Runtime fp32": in_onnx_runtime(exact, feed),
        "ONNX Runtime int8": in_onnx_runtime(quantised, feed),
        **in_open_vino(exact, feed, transformer=True),
    }


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # Without their telemetry package, OpenVINO and NNCF fall back on stubs that send nothing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    print("\n" + json.dumps(globals()[sys.argv[1]](Path(sys.argv[2]))))
