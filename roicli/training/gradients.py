"""A batch's gradients, worked out by several threads and processes and then added up."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from roicli.speed.threads import allowed_cores, set_own_threads
from roicli.training.processes import average_over_processes
from roicli.training.views import View

Loss = Callable[[Sequence[View]], Tensor]  # gives (views, losses)


class Gradients:
    """Shares a batch among lanes, each with a thread and a loss of its own from `make_loss`.

    Much of a step is serial, so views side by side keep a CPU busier than one view on all cores.
    """

    def __init__(self, make_loss: Callable[[], Loss], views: int, device: torch.device) -> None:
        cores = allowed_cores()
        self.lanes = math.gcd(cores, views) if device.type == "cpu" else 1
        self._losses = [make_loss() for _ in range(self.lanes)]
        # The threads last, because each keeps the kernels that were built for it.
        threads = ThreadPoolExecutor(self.lanes, "", set_own_threads, (cores // self.lanes,))
        self._map = threads.map if self.lanes > 1 else map

    def add_to(self, parameters: Sequence[Tensor], views: Sequence[View]) -> Tensor:
        """Adds the gradients of the views' mean loss, and gives each of the losses' means."""

        def of_share(loss: Loss, share: Sequence[View]) -> tuple[Tensor, Sequence[Tensor | None]]:
            losses = loss(share).sum(0) / len(views)
            return losses.detach(), torch.autograd.grad(losses.sum(), parameters, allow_unused=True)

        means = []
        for losses, found in self._map(of_share, self._losses, _even_shares(views, self.lanes)):
            # In the lanes' order, so that the sums are the same in every run.
            for parameter, gradient in zip(parameters, found, strict=True):
                if gradient is not None:
                    torch.autograd.backward(parameter, gradient)
            means.append(losses)
        losses = torch.stack(means).sum(0)
        # The losses too, so that all stop together if one of them is not finite.
        average_over_processes([losses, *(p.grad for p in parameters if p.grad is not None)])
        return losses.cpu()


def _even_shares(views: Sequence[View], lanes: int) -> list[list[View]]:
    """The largest view first, and each to the lane that has the fewest pixels."""
    shares: list[list[View]] = [[] for _ in views[:lanes]]
    for view in sorted(views, key=lambda view: -view.pixels.numel()):
        min(shares, key=lambda share: sum(own.pixels.numel() for own in share)).append(view)
    return shares
