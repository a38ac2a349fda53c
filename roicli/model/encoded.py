"""One image after the backbone, ready to be asked about boxes many times."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from roicli.errors import UsageError
from roicli.model.network import Network
from roicli.model.proposals import select_proposals, snap_to_cells
from roicli.model.resizing import Scaled
from roicli.model.spec import CONVS, FCS, STRIDE, Spec
from roicli.ops.boxes import MAX_LOG_GROWTH, clip, decode, sizes
from roicli.ops.pooling import Pooler

# Regions at a time: on a CPU, few enough for the pooled values to stay in cache.
_CHUNK = {"cpu": 320, "cuda": 2048}


def pooling_rule(spec: Spec, mode: str) -> str:
    return spec.pooling.align_variant if mode == "align" else mode


class EncodedImage:
    """Boxes go in and come out on the CPU, as float64 in the photo's pixels."""

    def __init__(
        self, network: Network, scaled: Scaled, maps: Tensor, mode: str, native: bool
    ) -> None:
        self.network, self.maps, self.photo_hw = network, maps, scaled.photo_hw
        self.map_hw = (maps.shape[2], maps.shape[3])
        self._input_hw = scaled.input_hw
        self._scale = torch.tensor(scaled.scale * 2, dtype=torch.float64)
        self._last_pixel = self._scale.new_tensor([0, 0, 1, 1]) * network.spec.coding.inclusive
        self._new_pooler = partial(Pooler, maps[0], pooling_rule(network.spec, mode), native)
        self._pooler = self._new_pooler()
        self._chunk = _CHUNK[maps.device.type]

    def propose(self, count: int) -> tuple[Tensor, Tensor]:
        """The RPN's boxes and scores, rounded as when written, so piping changes nothing."""
        spec = self.network.spec
        if spec.rpn is None:
            raise UsageError("these weights have no RPN: give boxes with --proposals")
        logits, deltas = self.network.rpn(self.maps)
        boxes, scores = select_proposals(
            logits,
            deltas,
            self.map_hw,
            self._input_hw,
            spec.rpn,
            spec.coding,
            count,
            float(self._scale[0]),
        )
        boxes = clip(boxes.cpu().double() / self._scale + self._last_pixel, self.photo_hw)
        boxes = boxes.round(decimals=2)
        usable = (sizes(boxes) > 0).all(1)
        return boxes[usable], scores.cpu()[usable]

    def forget_tables(self) -> None:
        """Frees what pooling has built, which is many times the size of the map."""
        self._pooler = self._new_pooler()

    def cells(self, boxes: Tensor) -> Tensor:
        """The boxes as the pooling sees them, in cells of the feature map."""
        spec = self.network.spec
        inputs = (boxes - self._last_pixel) * self._scale
        if spec.coding.whole_cells:
            inputs = snap_to_cells(inputs, at_least=1)
        if spec.pooling.stretch_to_map:
            per_pixel = [
                cells / pixels for cells, pixels in zip(self.map_hw, self._input_hw, strict=True)
            ]
            return (inputs * inputs.new_tensor(per_pixel[::-1] * 2)).float()
        return inputs.float() / STRIDE

    def score(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Class logits (R,K) and deltas (R,K,4)."""
        logits, deltas = self._by_chunk(
            boxes, lambda pooled: self.network.predict(self.network.embed(pooled))
        )
        deltas[..., 2:].clamp_(max=MAX_LOG_GROWTH)  # so that the plain formula gives our boxes
        return logits, deltas

    def features(self, boxes: Tensor, layer: str) -> Tensor:
        """Float32 (R,4096) from fc6 or fc7, or (R,C,7,7) from pool5."""

        def extract(pooled: Tensor) -> tuple[Tensor]:
            if layer == "pool5":
                name, values = CONVS[-1], pooled.permute(0, 3, 1, 2)
            else:
                name, values = layer, self.network.embed(pooled, FCS[: FCS.index(layer) + 1])
            return (values.float() * self.network.layer(name).output_scale,)

        return self._by_chunk(boxes, extract)[0].contiguous()

    def decode(self, boxes: Tensor, deltas: Tensor) -> Tensor:
        """Move boxes by deltas and clip them, by the rule that the weights were trained with."""
        coding = self.network.spec.coding
        if coding.whole_cells:
            moved = decode(snap_to_cells(boxes * self._scale, at_least=1), deltas.double())
            return clip(snap_to_cells(moved) / self._scale, self.photo_hw)
        if not coding.inclusive:
            return clip(decode(boxes, deltas.double()), self.photo_hw)
        moved = decode(boxes - self._last_pixel * (1 - coding.extra_width), deltas.double())
        return clip(moved, (self.photo_hw[0] - 1, self.photo_hw[1] - 1)) + self._last_pixel

    def _by_chunk(
        self, boxes: Tensor, work: Callable[[Tensor], tuple[Tensor, ...]]
    ) -> list[Tensor]:
        cells = self.cells(boxes).to(self.maps.device, non_blocking=True)
        while True:
            try:
                parts = [work(self._pooler(chunk)) for chunk in cells.split(self._chunk)]
                return [torch.cat(column).cpu() for column in zip(*parts, strict=True)]
            except torch.OutOfMemoryError:
                if self._chunk == 1:
                    raise
                self._chunk //= 2
