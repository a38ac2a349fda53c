"""Multinomial logistic regression."""

import numpy as np
import torch
from torch import Tensor


def fit_logistic(
    inputs: Tensor,
    labels: Tensor,
    class_count: int,
    penalty: float,
    row_weights: Tensor | None = None,
    most_steps: int = 100,
) -> tuple[Tensor, Tensor]:
    """The weight (K,D) and bias (K,) of a linear classifier of (N,D) `inputs`.

    They minimise the weighted mean of the cross-entropy, plus `penalty` / 2 * |weight|².
    """
    from scipy.optimize import minimize

    inputs = inputs.float()
    shares = torch.ones(len(inputs)) if row_weights is None else row_weights.float()
    shares, rows = shares / shares.sum(), torch.arange(len(inputs))

    def split(flat: np.ndarray) -> tuple[Tensor, Tensor]:
        table = torch.from_numpy(flat).float().view(class_count, -1)
        return table[:, :-1].contiguous(), table[:, -1].contiguous()

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weight, bias = split(flat)
        log_scores = torch.addmm(bias, inputs, weight.T).log_softmax(1)
        loss = -(shares * log_scores[rows, labels]).double().sum()
        errors = log_scores.exp_()
        errors[rows, labels] -= 1
        errors *= shares[:, None]
        gradient = torch.cat([errors.T @ inputs + penalty * weight, errors.sum(0)[:, None]], 1)
        return float(loss + penalty / 2 * weight.square().sum()), gradient.double().numpy().ravel()

    start = np.zeros(class_count * (inputs.shape[1] + 1))
    found = minimize(
        loss_and_gradient, start, jac=True, method="L-BFGS-B", options={"maxiter": most_steps}
    )
    return split(found.x)
