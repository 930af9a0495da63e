"""A linear classifier with few weights, along an elastic-net path (Wong et al. 2021)."""

from typing import NamedTuple

import torch
from torch import Tensor

L1_SHARE = 0.99
SMALLEST_WEIGHT = 1e-5  # that counts as a concept in use
FINEST_STEP, COARSEST_STEP, LEAST_PENALTY = 2**0.1, 2.0, 1e-4  # factors of λ; the last, of its first value
TOLERANCE, MOST_ITERATIONS = 0.05, 400  # the first as a share of λ


class Problem(NamedTuple):
    """Mean cross-entropy on standardised inputs. A solution is (classes, K + 1), with the biases last."""

    inputs: Tensor  # (N, K + 1), the last column 1
    label: Tensor  # (N,)
    shares: Tensor  # (N,) that sum to 1
    mean: Tensor  # (K,)
    scale: Tensor  # (K,) 0 for a constant column
    samples: float

    @classmethod
    def of(cls, inputs: Tensor, label: Tensor, counts: Tensor) -> "Problem":
        shares = (counts / counts.sum()).to(inputs.dtype)
        centred = inputs - (mean := shares @ inputs)
        scale = (shares @ centred.square()).rsqrt().where(inputs.amax(0) > inputs.amin(0), 0)
        return cls(
            torch.cat([centred.mul_(scale), torch.ones_like(inputs[:, :1])], 1),
            label,
            shares,
            mean,
            scale,
            float(counts.sum()),
        )

    def start(self, classes: int) -> Tensor:
        """The solution with no weights."""
        solution = self.inputs.new_zeros(classes, self.inputs.shape[1])
        solution[:, -1] = self.label.cpu().bincount(self.shares.cpu(), classes).clamp(min=1e-9).log()
        return solution

    def loss(self, log_probabilities: Tensor) -> float:
        return -float(self.shares.double() @ log_probabilities.gather(1, self.label[:, None])[:, 0].double())

    def gradient(self, log_probabilities: Tensor) -> Tensor:
        errors = log_probabilities.clamp(min=-50).exp_()  # denormal numbers would slow the product
        errors[torch.arange(len(errors), device=errors.device), self.label] -= 1
        return errors.mul_(self.shares[:, None]).T @ self.inputs

    def in_data_units(self, solution: Tensor) -> tuple[Tensor, Tensor]:
        weight = solution[:, :-1] * self.scale
        return weight, solution[:, -1] - weight @ self.mean


def solve(problem: Problem, start: Tensor, l1: Tensor | float, l2: float, tolerance: float) -> Tensor:
    """Minimises the loss + l1·‖W‖₁ + l2·‖W‖²/2 by FISTA, with backtracking and restarts.

    It ends when no entry of the proximal gradient exceeds `tolerance`.
    """
    penalised = torch.ones_like(start[0])
    penalised[-1] = 0
    solution, logits = start, problem.inputs @ start.T
    ahead, logits_ahead, momentum, step = solution, logits, 1.0, 1.0
    for _ in range(MOST_ITERATIONS):
        log_probabilities = logits_ahead.log_softmax(1)
        loss, gradient = problem.loss(log_probabilities), problem.gradient(log_probabilities)
        step *= 1.25 if momentum > 1 else 4
        while True:
            moved = ahead - step * gradient
            new = (
                moved.sign()
                * (moved.abs() - step * l1 * penalised).clamp(min=0)
                / (1 + step * l2 * penalised)
            )
            change, new_logits = new - ahead, problem.inputs @ new.T
            bound = loss + float((gradient * change).sum() + change.square().sum() / (2 * step))
            if not problem.loss(new_logits.log_softmax(1)) > bound + torch.finfo(new.dtype).eps * 4 * loss:
                break
            step /= 2
        if change.abs().max() <= tolerance * step:
            return new
        momentum = 1.0 if (change * (new - solution)).sum() < 0 else momentum
        following = (1 + (1 + 4 * momentum**2) ** 0.5) / 2
        share = (momentum - 1) / following
        ahead, logits_ahead = torch.lerp(new, solution, -share), torch.lerp(new_logits, logits, -share)
        solution, logits, momentum = new, new_logits, following
    return solution


def first_penalty(problem: Problem, classes: int) -> float:
    """The least λ at which every weight is 0."""
    gradient = problem.gradient((problem.inputs @ problem.start(classes).T).log_softmax(1))
    return float(gradient[:, :-1].abs().max()) / L1_SHARE


def follow_path(problem: Problem, classes: int, per_class: int) -> Tensor:
    """Lowers λ until the classes have `per_class` weights on average, and prunes those beyond."""
    solution, penalty = problem.start(classes), first_penalty(problem, classes)
    wanted, used = classes * per_class, 0
    least = LEAST_PENALTY * penalty
    while used < wanted and penalty > least:
        # The number of weights grows about as 1/λ.
        penalty /= min(COARSEST_STEP, max(FINEST_STEP, wanted / max(used, 1)))
        solution = solve(problem, solution, L1_SHARE * penalty, (1 - L1_SHARE) * penalty, TOLERANCE * penalty)
        used = int((solution[:, :-1].abs() > SMALLEST_WEIGHT).sum())
    sizes = solution[:, :-1].abs().flatten()
    kept = torch.zeros_like(sizes, dtype=torch.bool)
    kept[sizes.argsort(descending=True, stable=True)[: min(used, wanted)]] = True
    solution[:, :-1] *= kept.view(classes, -1)
    return solution


def effective_concepts(weight: Tensor) -> float:
    """NEC: the weights in use, for each class."""
    return int((weight.abs() > SMALLEST_WEIGHT).sum()) / len(weight)
