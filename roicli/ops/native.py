"""torchvision's compiled operators, loaded without its Python package.

`import torchvision` takes as long as `import torch`, and inference needs three kernels of it.
"""

import functools
import importlib
import importlib.util
from pathlib import Path
from typing import Any

import torch

from roicli.environment import import_without_trace


def operators(differentiable: bool = False) -> Any:
    """The `torch.ops.torchvision` namespace. Its gradients are registered by the package."""
    if differentiable:
        import_without_trace("torchvision")
    else:
        _load_library()
    return torch.ops.torchvision


@functools.cache
def _load_library() -> None:
    package = importlib.util.find_spec("torchvision")
    libraries = Path(package.origin).parent.glob("_C*.so") if package and package.origin else ()
    for library in libraries:
        torch.ops.load_library(str(library))
    if not hasattr(torch.ops.torchvision, "nms"):  # Windows: the package sets up the DLL path
        importlib.import_module("torchvision")
