"""Checks that a set of layers fits together as a VGG16 detector, of whatever widths."""

from roicli.model.spec import CONVS, FCS, POOLED_SIZE, RPN_LAYERS
from roicli.model.weights import Layer, Weights


def check_shapes(weights: Weights, shown_as: dict[str, str] | None = None) -> None:
    """Raises ValueError naming the first layer that is missing or misshapen."""

    def through(name: str, inputs: int, outputs: int | None = None) -> int:
        shown = (shown_as or {}).get(name, name)
        if not weights.layers.get(name):
            raise ValueError(f"{shown} is missing")
        width = _output_width(weights.layers[name], name, shown, inputs)
        if outputs not in (None, width):
            raise ValueError(f"{shown} has {width} outputs, not {outputs}")
        return width

    spec, channels = weights.spec, 3
    for name in CONVS:
        channels = through(name, channels)
    if spec.rpn:
        hidden, anchors = through("rpn_conv", channels), len(spec.rpn.anchors)
        through("rpn_score", hidden, anchors)
        through("rpn_delta", hidden, 4 * anchors)
    width = channels * POOLED_SIZE**2
    for name in FCS:
        width = through(name, width)
    if spec.classes:
        through("cls_score", width, len(spec.classes))
        through("bbox_pred", width, 4 * len(spec.classes))


def _output_width(layer: Layer, name: str, shown: str, width: int) -> int:
    if name in RPN_LAYERS[1:]:
        kernels: list[tuple[int, ...]] = [(1, 1)]
    elif name in (*CONVS, "rpn_conv"):
        kernels = [(3, 3)] if len(layer) == 1 else [(3, 3), (3, 1), (1, 3), (1, 1)]
    else:
        kernels = [()]
    for factor in layer:
        shape = tuple(factor.weight.shape)
        if shape[1:] not in [(width, *kernel) for kernel in kernels]:
            raise ValueError(f"{shown} has shape {shape}, but should end in {(width, *kernels[0])}")
        width = shape[0]
        for vector in (factor.bias, factor.scale):
            if vector is not None and vector.shape != (width,):
                raise ValueError(f"{shown} has {width} rows but a bias of {tuple(vector.shape)}")
    return width
