"""A classifier with few weights: the elastic net's choice of concepts, fitted again or exchanged."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from conceptry.trainer.parts.elastic_net import Problem, follow_path, solve

LOGIT_VARIANCE, EXCHANGED_VARIANCE = 2.0, 1.0  # of the priors behind the two ridges
REFIT_TOLERANCE = 1e-4
LEAST_VARIANCE = 1e-3  # added along every axis of the concepts, so that copies are penalised too
MOST_SWEEPS, MOST_EXCHANGES, MOST_NEWTON_STEPS = 4, 60, 20
LEAST_GAIN = 1e-8  # in the mean loss
NEGLIGIBLE_CURVATURE = 0.01  # as a share of the largest: such samples do not guide exchanges


class Sparsity(NamedTuple):
    """How many concepts a class reads on average, and whether the elastic net's choice may be exchanged."""

    per_class: int
    exchanges: bool = False


def fit_sparse(problem: Problem, classes: int, sparsity: Sparsity) -> Tensor:
    """Fits the path's weights again without the L1 term, which has shrunk them."""
    per_class = min(sparsity.per_class, len(problem.mean))
    solution, strength = follow_path(problem, classes, per_class), per_class / problem.samples
    if sparsity.exchanges:
        return _exchanged(problem, solution, _lenient_ridge(problem, strength / EXCHANGED_VARIANCE))
    barrier = torch.where(solution == 0, 1e9, 0.0).to(solution.dtype)  # an L1 term that keeps zeros at 0
    return solve(problem, solution, barrier, strength / LOGIT_VARIANCE, REFIT_TOLERANCE)


def _exchanged(problem: Problem, solution: Tensor, penalty: Tensor) -> Tensor:
    """Among concepts that are much alike, an L1 term takes several that say the same thing.

    Each class keeps its number of weights, and no step raises the penalised loss.
    """
    logits = (problem.inputs @ solution.T).double()
    for _ in range(MOST_SWEEPS):
        for label, row in enumerate(solution):
            logits[:, label] = -torch.inf
            regression = _OneClass(problem, penalty, logits.logsumexp(1), (problem.label == label).double())
            used = torch.cat([row[:-1].nonzero()[:, 0], row.new_tensor([len(row) - 1], dtype=torch.long)])
            best = regression.refit(used, row[used].double())
            best = min(best, regression.refit(*regression.exchange(best)), key=lambda fit: fit.loss)
            row.zero_()[best.used] = best.weights.to(row.dtype)
            logits[:, label] = problem.inputs[:, best.used].double() @ best.weights
    return solution


def _lenient_ridge(problem: Problem, strength: float) -> Tensor:
    """P in the penalty wᵀPw/2: the square root of the concepts' correlation matrix, scaled.

    A plain ridge would forbid the differences between similar concepts, which tell similar classes apart.
    """
    concepts = problem.inputs[:, :-1]
    variances, axes = torch.linalg.eigh(((concepts * problem.shares[:, None]).T @ concepts).double())
    root = (axes * (variances.clamp(min=0) + LEAST_VARIANCE).sqrt()) @ axes.T
    penalty = functional.pad(root.mul_(strength), (0, 1, 0, 1))
    penalty[-1, -1] = 1e-12  # the bias of a class with no samples has no other curvature
    return penalty


class _Fit(NamedTuple):
    used: Tensor  # columns of the inputs, the bias last
    weights: Tensor
    loss: float


class _OneClass(NamedTuple):
    """With the other classes' logits held still, cross-entropy is a logistic regression with an offset."""

    problem: Problem
    penalty: Tensor
    others: Tensor  # (N,) the log-sum-exp of their logits
    target: Tensor  # (N,) 1 for this class

    def refit(self, used: Tensor, weights: Tensor) -> _Fit:
        """By Newton's method, halving a step that overshoots."""
        inputs, shares = self.problem.inputs[:, used].double(), self.problem.shares.double()
        penalty = self.penalty[used[:, None], used]

        def loss_of(weights: Tensor) -> float:
            errors = functional.binary_cross_entropy_with_logits(
                inputs @ weights - self.others, self.target, shares, reduction="sum"
            )
            return float(errors + weights @ penalty @ weights / 2)

        loss = loss_of(weights)
        for _ in range(MOST_NEWTON_STEPS):
            errors, curvature = self._derivatives(inputs @ weights)
            gradient = errors @ inputs + penalty @ weights
            step = torch.linalg.solve((inputs * curvature[:, None]).T @ inputs + penalty, gradient)
            while gradient @ step > LEAST_GAIN and not (new := loss_of(weights - step)) < loss:
                step /= 2
            if not gradient @ step > LEAST_GAIN:
                break
            weights, loss = weights - step, new
        return _Fit(used, weights, loss)

    def exchange(self, fit: _Fit) -> tuple[Tensor, Tensor]:
        """Gives a used concept for an unused one, the best pair first, while the loss's quadratic
        approximation wᵀHw/2 − bᵀw falls. Only the used rows of H are formed."""
        inputs, used = self.problem.inputs, fit.used.clone()
        if len(used) == 1:
            return used, fit.weights
        errors, curvature = self._derivatives(inputs[:, used].double() @ fit.weights)
        near = curvature > NEGLIGIBLE_CURVATURE * curvature.max()
        rooted = inputs[near] * curvature[near, None].sqrt()
        diagonal = rooted.square().sum(0) + self.penalty.diagonal()
        rows = rooted[:, used].T @ rooted + self.penalty[used]
        gradient = errors.to(inputs.dtype) @ inputs + fit.weights @ self.penalty[used]
        linear = fit.weights @ rows - gradient
        for _ in range(MOST_EXCHANGES):
            gains = exchange_gains(rows, diagonal, linear, used)[:-1]
            place, column = divmod(int(gains.argmax()), len(diagonal))
            if not gains[place, column] > LEAST_GAIN:
                break
            used[place], rows[place] = column, rooted[:, column] @ rooted + self.penalty[column]
        return used, torch.linalg.solve(rows[:, used], linear[used])

    def _derivatives(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The first and second of the loss, by each sample's logit."""
        chances, shares = (logits - self.others).sigmoid(), self.problem.shares
        return (chances - self.target) * shares, chances * (1 - chances) * shares


def exchange_gains(rows: Tensor, diagonal: Tensor, linear: Tensor, used: Tensor) -> Tensor:
    """(used, all): how far the minimum of wᵀHw/2 − bᵀw falls if that column takes that place.

    `rows` are H's used ones, `diagonal` is its diagonal, and `linear` is b.
    """
    inverse = torch.linalg.inv(rows[:, used])
    weights, explained, pivots = inverse @ linear[used], inverse @ rows, inverse.diagonal()[:, None]
    # Each column's slope and curvature once the place is given up, and the other weights have followed.
    slope = linear - weights @ rows + explained * weights[:, None] / pivots
    curvature = diagonal - (rows * explained).sum(0) + explained.square() / pivots
    gains = (slope.square() / curvature - weights[:, None].square() / pivots) / 2
    return gains.index_fill_(1, used, -torch.inf)
