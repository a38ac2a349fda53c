"""Checks that stored layers fit together, whatever their widths."""

from collections.abc import Mapping, Sequence

from roicli.model.weights import Layer

_FACTOR_KERNELS = ((3, 3), (3, 1), (1, 3), (1, 1))


class ShapeCheck:
    """Each method gives a layer's width, or raises ValueError naming it as `shown_as` does."""

    def __init__(
        self, layers: Mapping[str, Layer], shown_as: Mapping[str, str] | None = None
    ) -> None:
        self._layers, self._shown_as = layers, shown_as or {}

    def convolution(self, name: str, inputs: int, outputs: int | None = None) -> int:
        whole = len(self._layers.get(name, ())) == 1
        return self._width(name, inputs, outputs, _FACTOR_KERNELS[: 1 if whole else None])

    def pointwise(self, name: str, inputs: int, outputs: int | None = None) -> int:
        return self._width(name, inputs, outputs, [(1, 1)])

    def linear(self, name: str, inputs: int, outputs: int | None = None) -> int:
        return self._width(name, inputs, outputs, [()])

    def norm(self, name: str, width: int) -> int:
        (factor,) = self._layer(name)
        if factor.bias is None or not factor.weight.shape == factor.bias.shape == (width,):
            raise ValueError(f"{name} has shape {tuple(factor.weight.shape)}, not ({width},)")
        return width

    def inputs_of(self, name: str) -> int:
        return self._layer(name)[0].weight.shape[1]

    def _layer(self, name: str) -> Layer:
        if not self._layers.get(name):
            raise ValueError(f"{self._shown_as.get(name, name)} is missing")
        return self._layers[name]

    def _width(
        self, name: str, width: int, outputs: int | None, kernels: Sequence[tuple[int, ...]]
    ) -> int:
        shown = self._shown_as.get(name, name)
        for factor in self._layer(name):
            shape = tuple(factor.weight.shape)
            if shape[1:] not in [(width, *kernel) for kernel in kernels]:
                raise ValueError(
                    f"{shown} has shape {shape}, but should end in {(width, *kernels[0])}"
                )
            width = shape[0]
            for vector in (factor.bias, factor.scale):
                if vector is not None and vector.shape != (width,):
                    raise ValueError(
                        f"{shown} has {width} rows but a bias of {tuple(vector.shape)}"
                    )
        if outputs not in (None, width):
            raise ValueError(f"{shown} has {width} outputs, not {outputs}")
        return width
