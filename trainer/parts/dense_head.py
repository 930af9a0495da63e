"""Logistic regression with a ridge, by L-BFGS."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

MOST_ITERATIONS = 300
CHUNK_LOGITS = 2**17  # on a CPU, so that they stay in its cache between the two products
CURVATURE = 1e-3  # of a well-fitted sample's loss. It sets only the speed.
LEAST_CHANGE = 1e-9  # of the mean loss; float32 resolves no less


def minimise(loss: Callable[[], Tensor], weights: list[Tensor], iterations: int) -> None:
    """For a smooth, convex loss in float64."""
    solver = _lbfgs(weights, iterations, 1e-13)

    def with_gradients() -> Tensor:
        solver.zero_grad()
        (value := loss()).backward()
        return value.detach()

    solver.step(with_gradients)


@torch.no_grad()
def fit_dense(
    inputs: Tensor, label: Tensor, counts: Tensor, classes: int, penalty: float
) -> tuple[Tensor, Tensor]:
    """The weights and biases that minimise the cross-entropy, summed with `counts`, plus `penalty` times
    their squares. The biases are penalised as those of centred inputs."""
    total = float(counts.sum())
    shares, ridge = (counts / total).float(), 2 * penalty / total
    centre = shares @ inputs
    inputs = functional.pad(inputs - centre, (0, 1), value=1.0)
    # Along whitened axes, correlated concepts and rare classes take no more iterations than others.
    variances, axes = torch.linalg.eigh(((inputs * shares[:, None]).T @ inputs).double())
    rates = label.cpu().bincount(shares.cpu(), classes).to(inputs.device)
    scales = (CURVATURE * rates[:, None] * variances.clamp(min=0) + ridge).rsqrt().float()
    inputs = inputs @ axes.float()
    rows = max(1, CHUNK_LOGITS // classes) if inputs.is_cpu else len(inputs)
    chunks = list(
        zip(inputs.split(rows), label[:, None].split(rows), shares[:, None].split(rows), strict=True)
    )
    scaled = torch.zeros_like(scales)

    def loss_and_gradient() -> Tensor:
        weights = scaled * scales
        loss, gradient = ridge / 2 * weights.double().square().sum(), ridge * weights
        for values, truth, share in chunks:
            log_probabilities = (values @ weights.T).log_softmax(1)
            loss -= (share * log_probabilities.gather(1, truth)).double().sum()
            errors = log_probabilities.clamp_(min=-50).exp_()  # denormal numbers would slow the product
            errors.scatter_add_(1, truth, torch.full_like(share, -1))
            gradient.addmm_(errors.T, values * share)
        scaled.grad = gradient * scales
        return loss

    _lbfgs([scaled], MOST_ITERATIONS, LEAST_CHANGE).step(loss_and_gradient)
    solution = (scaled * scales) @ axes.float().T
    return solution[:, :-1], solution[:, -1] - solution[:, :-1] @ centre


def _lbfgs(weights: list[Tensor], iterations: int, least_change: float) -> torch.optim.LBFGS:
    return torch.optim.LBFGS(
        weights,
        max_iter=iterations,
        tolerance_grad=1e-9,
        tolerance_change=least_change,
        history_size=20,
        line_search_fn="strong_wolfe",
    )
