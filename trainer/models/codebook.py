"""The codebook model, which is ours: a distribution over whole concept vectors, and a head that reads only
hard ones. docs/models.md has the formulas."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from conceptry.shards.format.source import UNLABELLED
from conceptry.shards.loading.batch import Batch
from conceptry.trainer.parts.annotations import Annotations
from conceptry.trainer.parts.book import LEAST_SHARED, class_cells, concept_vectors
from conceptry.trainer.parts.contract import (
    ConceptModel,
    Encoding,
    HeadMixture,
    Intervention,
    Output,
    SparseHeadConfig,
    Step,
)
from conceptry.trainer.parts.criterion import Criterion, all_known_on_cpu
from conceptry.trainer.parts.fitted_head import HEAD_PENALTY, FittedHead
from conceptry.trainer.parts.idle import NO_HEAD_RATE, SPARSE_PENALTY, Conditions, Idle
from conceptry.trainer.parts.layers import MOST_UNITS, mlp
from conceptry.trainer.parts.task import ConceptSpace, Task

MISMATCH = math.log(1e-6)  # added to a vector's score for each correction that it contradicts
RAREST = 1e-4  # of a concept's rates
NEVER = -1e4  # a log-probability


class CodebookConfig(SparseHeadConfig):
    """The keys of `model.name=codebook`."""

    lambda_c: float | None = Field(
        None,
        ge=0,
        description="Weight of the mean concept loss. Null means a twentieth of the number of concepts.",
    )
    lambda_v: float = Field(1.0, ge=0, description="Weight of the whole concept vector's loss.")
    lambda_class: float | None = Field(
        None,
        ge=0,
        description="Weight of the class branch's label loss; 0 leaves that branch out. Null means 1 where "
        "most samples' concept vectors are too rare for the book, and 0 otherwise.",
    )
    book_size: int = Field(1024, ge=1, le=MOST_UNITS, description="The most vectors that the book holds.")
    candidates: int = Field(
        8,
        ge=1,
        le=1024,
        description="Of the book's vectors that contradict a correction, this many stay in use, with the "
        "corrected values written into them.",
    )
    residual_size: int = Field(64, ge=0, le=MOST_UNITS, description="Dimensions of the residual; 0 is none.")
    hidden_size: int = Field(
        256, ge=0, le=MOST_UNITS, description="Hidden units in each branch; 0 is a linear map."
    )
    dropout: float = Field(0.3, ge=0, lt=1, description="Share of the features dropped in training.")
    head_penalty: float = Field(0.003, gt=0, description=HEAD_PENALTY)
    whiten: bool = Field(True, description="Learn the concept logits along the book's whitened axes.")

    def class_weight(self, task: Task | None) -> float:
        """Without a book, only the class branch pools the evidence of concepts that go together."""
        if self.lambda_class is not None:
            return self.lambda_class
        return float(task is None or task.recurring_share < 0.5)

    def idle_keys(self, conditions: Conditions) -> dict[str, Idle]:
        idle = super().idle_keys(conditions) | {"train.head_lr": NO_HEAD_RATE}
        if self.head_concepts:
            idle["model.head_penalty"] = SPARSE_PENALTY
        if conditions.all_known and not (self.residual_size or self.class_weight(conditions.task)):
            idle["model.lambda_y"] = Idle("the head is fitted", "set model.residual_size above 0")
        return idle


class Independent(NamedTuple):
    """A distribution of independent concepts for each row. All but `space` are (B, K)."""

    space: ConceptSpace
    means: Tensor  # in a head's units
    present: Tensor  # log-probabilities of a binary concept
    absent: Tensor  # 0 for a categorical concept's values, since one of the others is present
    precision: Tensor  # of a graded concept's Gaussian

    @classmethod
    def around(cls, space: ConceptSpace, means: Tensor, precision: Tensor, floor: float) -> "Independent":
        present, absent = (share.clamp(min=0).log().clamp(min=floor) for share in (means, 1 - means))
        return cls(space, means, present * space.binary, absent * space.yes_or_no, precision)

    def of_book(self, book: Tensor) -> Tensor:
        """(B, V) log-probabilities."""
        total = self.present @ book.T + self.absent @ (1 - book).T
        if not self.space.has_graded:
            return total
        squares = _squared_distances(self.means, book, self.precision * self.space.graded)
        return total - squares.to(total.dtype) / 2 + self._peaks().sum(1, keepdim=True)

    def of_cells(self, vectors: Tensor) -> Tensor:
        """(B, K) log-probabilities of each row's own vector."""
        cells = self.present * vectors + self.absent * (1 - vectors)
        if not self.space.has_graded:
            return cells
        return (
            cells + self._peaks() - self.space.graded * self.precision * (vectors - self.means).square() / 2
        )

    def _peaks(self) -> Tensor:
        """The log of the Gaussian's height, times the width of a grade."""
        heights = (self.precision / (2 * math.pi)).log() / 2 - self.space.scale.log()
        return heights.clamp(max=0) * self.space.graded

    def given(self, mask: Tensor, values: Tensor, mismatch: float) -> "Independent":
        """Sure of `values` under `mask`: any other value, or the next grade, scores `mismatch`."""
        precision = (-2 * mismatch * self.space.scale.square()).expand_as(values)
        sure = self.around(self.space, values.detach(), precision, mismatch)
        return Independent(
            self.space, *(new.where(mask, unsure) for new, unsure in zip(sure[1:], self[1:], strict=True))
        )


class ClassBranch(nn.Module):
    """A classifier whose answer is taken apart: into what it implies of the concepts, and the rest."""

    rates: Tensor  # (classes, K) how often a class has each binary concept
    share: Tensor  # (1,) of its evidence that each concept gets
    explained: Tensor  # a basis of the logits that are linear in `rates`, padded with zeros

    def __init__(self, width: int, hidden: int, concepts: int, classes: int) -> None:
        super().__init__()
        self.layer = mlp(width, hidden, classes)
        self.register_buffer("rates", torch.full((classes, concepts), 0.5))
        self.register_buffer("share", torch.ones(1))
        self.register_buffer("explained", torch.zeros(classes, min(classes, concepts + 1)))

    def fit(self, space: ConceptSpace, training: Annotations, class_counts: Sequence[int]) -> None:
        concepts, known, label, _ = training.take(training.label != UNLABELLED)
        sums, counts = (
            torch.zeros_like(self.rates, dtype=torch.float64).index_add_(0, label, cells.double())
            for cells in (space.from_data(concepts) * known, known)
        )
        storable = (counts > 0) & class_cells(space, training, class_counts)
        means = (sums / counts).where(storable, (sums.sum(0) / counts.sum(0)).nan_to_num())
        self.rates.copy_(means.clamp(RAREST, 1 - RAREST).where(space.binary, 0.5))
        # Concepts that all follow from a few classes would each repeat the same evidence.
        centred = (means - means.mean(0))[:, space.binary]
        if (spectrum := torch.linalg.svdvals(centred).square()).sum() > 1e-12:
            self.share.fill_(float(spectrum.sum() ** 2 / spectrum.square().sum()) / centred.shape[1])
        axes, sizes, _ = torch.linalg.svd(functional.pad(means, (0, 1), value=1.0), full_matrices=False)
        self.explained.copy_(axes * (sizes > 1e-6 * sizes[0]))

    def forward(self, features: Tensor, space: ConceptSpace) -> tuple[Tensor, Tensor, Tensor]:
        """Its logits, the concept logits that they imply, and their part that no concept explains."""
        logits = self.layer(features)
        classes = logits.softmax(1)
        implied = _odds(space, classes @ self.rates, classes @ (1 - self.rates))
        return logits, implied, logits - logits @ self.explained @ self.explained.T


class Codebook(ConceptModel):
    """Scores the book's V vectors, and one entry more for all that lie outside it, whose concepts are
    independent. The side channel is the residual."""

    Config = CodebookConfig
    own_rows_only = True
    sized_by_annotations = ("book", "biases", "answers", "prior", "independent")
    book: Tensor  # (V, K)
    prior: Tensor  # (V + 1,) log frequencies
    independent: Tensor  # (V + 1,) log frequencies if concepts were independent; 0 for the outside
    typical: Tensor  # (K,) the logits of the concepts' rates, from which training starts
    biases: Tensor  # (V,) d
    answers: Tensor  # (V, classes) the head's probabilities for each vector
    whitening: Tensor | None
    screened: Tensor  # (1,) 1 if the book holds only vectors that enough samples share

    def __init__(self, config: CodebookConfig, task: Task, width: int) -> None:
        super().__init__(config, task, width)
        count, self.class_counts = self.concepts.count, task.class_counts
        self.most_vectors, self.most_candidates = config.book_size, config.candidates
        self.dropout = nn.Dropout(config.dropout)
        self.concept_layer = mlp(width, config.hidden_size, count)
        self.residual_layer = self.offset = None
        if config.residual_size:
            self.residual_layer = mlp(width, config.hidden_size, config.residual_size)
            self.offset = nn.Linear(config.residual_size, len(task.classes), bias=False)
        self.fitted_head = FittedHead(task, config.head_penalty, config.head_sparsity)
        self.sharpness = nn.Parameter(torch.ones(1))  # a
        self.cooccurrence = nn.Parameter(torch.ones(1))  # b
        self._new_book(0)
        self.log_precision = nn.Parameter(torch.zeros(count)) if self.concepts.has_graded else None
        self.register_buffer("typical", torch.zeros(count))
        self.register_buffer("screened", torch.ones(1))
        self.register_buffer("whitening", torch.eye(count) if config.whiten else None)
        self.class_branch = None
        if class_weight := config.class_weight(task):
            self.class_branch = ClassBranch(width, config.hidden_size, count, len(task.classes))
            self.loss_weights["class"] = class_weight
        self.loss_weights["vector"] = config.lambda_v
        if config.lambda_c is None:
            self.loss_weights["concept"] = count / 20
        self.register_load_state_dict_pre_hook(Codebook._make_room)

    def _new_book(self, size: int) -> None:
        zeros = self.concepts.offset.new_zeros
        self.candidates = min(self.most_candidates, size + 1)
        self.register_buffer("book", zeros(size, self.concepts.count))
        self.register_buffer("answers", zeros(size, len(self.class_counts)))
        self.register_buffer("prior", zeros(size + 1))
        self.register_buffer("independent", zeros(size + 1))
        if hasattr(self, "biases"):
            del self.biases
        # DDP and ZeRO cannot train an empty parameter.
        self.biases = nn.Parameter(zeros(size)) if size else nn.Buffer(zeros(0))

    def _make_room(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        if len(stored := state[f"{prefix}book"]) != len(self.book):
            self._new_book(len(stored))

    @torch.no_grad()
    def fit_annotations(self, training: Annotations, criterion: Criterion) -> None:
        self.fitted_head.fit(self.concepts, training, criterion.class_weights)
        if self.class_branch is not None:
            self.class_branch.fit(self.concepts, training, self.class_counts)
        vectors, counts, storable = concept_vectors(self.concepts, training, self.class_counts)
        book, kept = vectors[storable][: self.most_vectors], counts[storable][: self.most_vectors]
        if not book.equal(self.book):  # after `train.init_from`, the same book keeps its biases
            self._new_book(len(book))
        self.screened.fill_(1)
        if not len(vectors):
            return
        self.book.copy_(book)
        self.answers.copy_(self.fitted_head(book).softmax(1))
        # After Good and Turing, a vector that occurs just once counts as a new one.
        outside = (counts.sum() - kept[kept > 1].sum() + 0.5) / (counts.sum() + 1)
        self.prior.copy_(torch.cat([(1 - outside) * kept / kept.sum(), outside[None]]).log())
        rates = (counts / counts.sum()).float()[None] @ vectors
        typical = Independent.around(self.concepts, rates, torch.ones_like(rates), NEVER)
        self.independent[:-1] = typical.of_book(book)[0]
        self.typical.copy_(
            _odds(self.concepts, rates[0].clamp(RAREST, 1 - RAREST), 1 - rates[0].clamp(RAREST, 1 - RAREST))
        )
        # After `train.init_from`, the concept layer has learnt along the axes that are there.
        if self.whitening is not None and self.whitening.equal(torch.eye(len(self.whitening))):
            # The axes of only a few vectors would give those vectors away.
            many = len(commonest := vectors[: self.most_vectors]) >= LEAST_SHARED * self.concepts.count
            self.whitening.copy_(_whitening(commonest if many else book, self.concepts.binary))

    def encode(self, features: Tensor) -> Encoding:
        return self._encode(features)[0]

    def _encode(self, features: Tensor) -> tuple[Encoding, Tensor | None]:
        """Also gives the class branch's logits."""
        features = self.dropout(features)
        logits = self.concept_layer(features)
        logits = self.typical + (logits if self.whitening is None else logits @ self.whitening)
        side = features[:, :0] if self.residual_layer is None else self.residual_layer(features)
        if self.class_branch is None:
            return Encoding(logits, side), None
        classes, implied, rest = self.class_branch(features, self.concepts)
        return Encoding(
            logits + self.class_branch.share * (implied - self.typical), torch.cat([side, rest], 1)
        ), classes

    def predict(self, encoding: Encoding, intervention: Intervention | None = None) -> Output:
        space, (concepts, mask) = self.concepts, self._corrected(encoding.concept_logits, intervention)
        scores = self._scores(concepts)
        marginals = concepts.means.where(mask | space.continuous, _mean(scores, self.book, concepts.means))
        return Output(self._mixture(scores, concepts.means, mask, encoding.side), space.to_data(marginals))

    def head_mixture(self, encoding: Encoding, intervention: Intervention | None) -> HeadMixture:
        concepts, mask = self._corrected(encoding.concept_logits, intervention)
        weights, agreeing = self._scores(concepts).softmax(1), self._agreeing(concepts.means, mask)
        best, overwritten = self._overwritten(weights, agreeing, concepts.means, mask)
        inside = concepts.means[:, None].where(self.concepts.continuous, self.book)
        return HeadMixture(
            torch.cat([weights[:, :-1] * agreeing, best], 1),
            torch.cat([inside, overwritten], 1),
            self.fitted_head.weight,
            self.fitted_head.bias + self._offsets(encoding.side),
        )

    def typical_mixture(self, typical: Encoding) -> HeadMixture:
        vectors = torch.cat([self.book, self.concepts.activate(typical.concept_logits)])
        offsets = self.fitted_head.bias + self._offsets(typical.side)
        return HeadMixture(self.prior.softmax(0)[None], vectors[None], self.fitted_head.weight, offsets)

    def marginal_logits(self, logits: Tensor) -> Tensor:
        space, concepts = self.concepts, self._independent(logits)
        scores = self._scores(concepts)
        present = _mean(scores, self.book, concepts.means)
        absent = _mean(scores, 1 - self.book, concepts.absent.exp())
        return logits.where(space.continuous, _odds(space, present, absent).where(space.binary, present))

    def losses(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        space, ((logits, residual), classes) = self.concepts, self._encode(batch.inputs)
        concepts, truth = self._independent(logits), space.from_data(batch.concepts)
        vectors = space.rounded(truth) * batch.known
        agreeing = self._scores(concepts.given(batch.known, vectors, NEVER))
        # Conditioning takes the known cells' own probability out of the scores that agree with them.
        known = agreeing.logsumexp(1) + (concepts.of_cells(vectors) * batch.known).sum(1)
        if all_known_on_cpu(batch):
            label_logits = self.fitted_head(truth) + self._offsets(residual)
        else:
            means = truth.where(batch.known, concepts.means.detach())
            label_logits = self._mixture(agreeing, means, batch.known, residual)
        terms = {
            "concept": step.criterion.concepts(logits, batch),
            "vector": (self._scores(concepts).logsumexp(1) - known).mean(),
            "label": step.criterion.label(label_logits, batch),
        }
        return terms if classes is None else terms | {"class": step.criterion.label(classes, batch)}

    def concept_head(self) -> FittedHead:
        return self.fitted_head

    def in_book(self, concepts: Tensor, known: Tensor) -> Tensor:
        return self._agreeing(self.concepts.rounded(self.concepts.from_data(concepts)), known).any(1)

    def _independent(self, logits: Tensor) -> Independent:
        space = self.concepts
        logits = (self.sharpness * logits).where(space.binary, logits)
        present = functional.logsigmoid(logits).where(space.yes_or_no, space.comparable(logits))
        return Independent(
            space,
            space.activate(logits),
            present * space.binary,
            functional.logsigmoid(-logits) * space.yes_or_no,
            (space.scale if self.log_precision is None else self.log_precision.exp()).expand_as(logits),
        )

    def _corrected(self, logits: Tensor, intervention: Intervention | None) -> tuple[Independent, Tensor]:
        """Also gives the mask of the concepts that are now sure."""
        concepts = self._independent(logits)
        if intervention is None:
            return concepts, torch.zeros_like(concepts.means, dtype=torch.bool)
        mask = self.concepts.touched(intervention.mask)
        return concepts.given(mask, self.activations(logits, intervention), MISMATCH), mask

    def _scores(self, concepts: Independent) -> Tensor:
        """(B, V + 1). The independent vectors outside the book have a total probability of 1."""
        inside = concepts.of_book(self.book) + self.biases
        return functional.pad(inside, (0, 1)) + self.cooccurrence * (self.prior - self.independent)

    def _agreeing(self, vectors: Tensor, mask: Tensor) -> Tensor:
        """(B, V) whether a vector of the book has a row's values under its mask."""
        space = self.concepts
        if space.all_binary:
            return (vectors * mask) @ (1 - self.book).T + ((1 - vectors) * mask) @ self.book.T < 1e-3
        weights = (mask & ~space.continuous) * space.scale.double().square()
        return _squared_distances(vectors, self.book, weights) < 1e-6

    def _mixture(self, scores: Tensor, means: Tensor, mask: Tensor, side: Tensor) -> Tensor:
        """Log-probabilities of the label, with `means` fixed under `mask`."""
        space, weights, offsets = self.concepts, scores.softmax(1), self._offsets(side)
        agreeing = self._agreeing(means, mask)
        # An offset multiplies the head's answers, so two products sum over all the vectors that agree.
        factors = (offsets + functional.linear(means * space.continuous, self.fitted_head.weight)).softmax(1)
        shares = weights[:, :-1] * agreeing / (factors @ self.answers.T).clamp(min=1e-15)
        labels = factors * (shares @ self.answers)
        best, vectors = self._overwritten(weights, agreeing, means, mask)
        others = (self.fitted_head(vectors) + offsets[:, None]).softmax(2)
        return (labels + (best[:, None] @ others)[:, 0]).clamp(min=1e-30).log().log_softmax(1)

    def _overwritten(
        self, weights: Tensor, agreeing: Tensor, means: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The weights of the likeliest vectors that do not agree, and those vectors with the corrections
        written in. Outside the book, the likeliest stands for all."""
        best, places = weights.masked_fill(functional.pad(agreeing, (0, 1)), 0).topk(self.candidates, 1)
        inside = functional.pad(self.book, (0, 0, 0, 1))[places]
        vectors = inside.where(places[:, :, None] < len(self.book), self.concepts.rounded(means)[:, None])
        return best, means[:, None].where((mask | self.concepts.continuous)[:, None], vectors)

    def _offsets(self, side: Tensor) -> Tensor:
        classes = len(self.fitted_head.bias)
        offsets = side.new_zeros(side.shape[0], classes) if self.class_branch is None else side[:, -classes:]
        return offsets if self.offset is None else offsets + self.offset(side[:, : self.offset.in_features])


def _odds(space: ConceptSpace, present: Tensor, absent: Tensor) -> Tensor:
    """The logits of binary concepts with these probabilities; 0 for any other."""
    return present.clamp(min=1e-30).log() * space.binary - absent.clamp(min=1e-30).log() * space.yes_or_no


def _squared_distances(rows: Tensor, book: Tensor, weights: Tensor) -> Tensor:
    """(B, V) in float64, because the expanded square cancels digits."""
    rows, book, weights = (tensor.double() for tensor in (rows, book, weights))
    return (
        weights @ book.square().T
        - 2 * (weights * rows) @ book.T
        + (weights * rows.square()).sum(1, keepdim=True)
    )


def _mean(scores: Tensor, inside: Tensor, outside: Tensor) -> Tensor:
    weights = scores.softmax(1)
    return weights[:, :-1] @ inside + weights[:, -1:] * outside


def _whitening(book: Tensor, binary: Tensor) -> Tensor:
    """Graded and continuous concepts pass through, since their logits are z-scores."""
    whitening, centred = torch.eye(len(binary)), (book - book.mean(0))[:, binary].double()
    values, axes = torch.linalg.eigh(centred.T @ centred)
    if len(book) and len(values) and values.mean() > 0:
        factors = (values + 0.05 * values.mean()).rsqrt()
        whitening[binary[:, None] & binary] = ((axes * factors) @ axes.T).float().flatten()
    return whitening
