"""What the report's names and headings mean, for a reader who has not seen the manual."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from conceptry.trainer.config.loading import config_keys
from conceptry.trainer.metrics.table import CONCEPT_LEAKAGE, LEAKAGE, METRICS, PER_CLASS, PER_CONCEPT
from conceptry.trainer.network.registry import short_model_name
from conceptry.trainer.report.settings import DISENTANGLER_KEY, Study
from conceptry.trainer.report.sources import Run
from conceptry.trainer.report.tables import Table

# fmt: off
MODELS = {
    "codebook": ("Codebook model", "It weighs whole combinations of concepts that it saw in training, which "
                 "make up its book. Its side channel can shift the label that they give."),
    "cbm": ("Concept bottleneck model", "It predicts each concept, and the label from those alone."),
    "crbm": ("Concept-residual model", "It predicts the label from the concepts and from a few unnamed "
             "features of the image, the residual, which are its side channel."),
    "eecbm": ("Energy-ensemble concept bottleneck model", "Each concept's probability scales a vector of "
              "image features. Those vectors are its side channel."),
    "cem": ("Concept embedding model", "Each concept's probability mixes two vectors of image features. "
            "Those vectors are its side channel."),
    "intcem": ("Intervention-aware concept embedding model", "A concept embedding model that is trained to "
               "be corrected, and learns which concept to ask about."),
    "mixcem": ("Mixture of concept embeddings", "A concept embedding model that relies less on its side "
               "channel where it is unsure of a concept."),
    "scbm": ("Stochastic concept bottleneck model", "Its concepts are correlated, so correcting one moves "
             "the others."),
    "logitcbm": ("Concept bottleneck model on logits", "It predicts the label from the concepts' log-odds."),
    "hybridcbm": ("Hybrid concept bottleneck model", "Its side channel is a set of unnamed units."),
    "probcbm": ("Probabilistic concept bottleneck model", "Each concept is a vector with an uncertainty."),
    "coopcbm": ("Cooperative concept bottleneck model", "A second guess at the label aids its training."),
    "ecbm": ("Energy-based concept bottleneck model", "It searches for the concepts and label that together "
             "fit the image best."),
    "blackbox": ("Black box", "An ordinary classifier, for comparison. Its label never reads the concepts."),
}
PLUG_IN = ("A model of the user's own", "It is not one of conceptry's.")
DISENTANGLERS = {
    "iternorm": "removing the correlations between the two (IterNorm)",
    "decorrelation": "a penalty on their correlation",
    "club": "a penalty on an estimate of their mutual information (CLUB)",
    "hsic": "a penalty on any dependence between them (the Hilbert-Schmidt independence criterion)",
}
_METRICS = {
    "task_accuracy": "The share of samples whose label is right, with the model's own concepts.",
    "balanced_accuracy": "The mean over classes of the share that is found, so a rare class counts as "
                         "much as a common one.",
    "top5_accuracy": "The share of samples whose class is among the five likeliest.",
    "task_auroc": "How often a sample of a class scores higher for it than a sample of another class. "
                  "0.5 is a coin toss, and 1 is perfect.",
    "task_f1": "The harmonic mean of precision and recall, averaged over the classes.",
    "task_auprc": "The area under precision against sensitivity. Guessing scores the prevalence.",
    "sensitivity": "The share of positive samples that are called positive, at the model's threshold.",
    "specificity": "The share of negative samples that are called negative, at the model's threshold.",
    "threshold": "The probability above which the model calls a sample positive.",
    "corrected_threshold": "The threshold that takes its place once the concepts have been corrected.",
    "task_mae": "How many grades the predicted class lies from the true one, on average. Lower is better.",
    "task_kappa": "Agreement with the true grade beyond chance, with a miss weighted by its square. 0 is "
                  "chance, and 1 is perfect.",
    "task_loss": "The cross-entropy of the label. Lower is better.",
    "concept_accuracy": "The share of annotated concepts that are right. A grade is right if it rounds to "
                        "the true one.",
    "concept_auroc": "The mean AUROC of the concepts. 0.5 is a coin toss, and 1 is perfect.",
    "concept_f1": "The harmonic mean of precision and recall, averaged over the concepts.",
    "attribute_f1": "F1 averaged over each concept's values, and then over the concepts.",
    "concept_rmse": "The root mean squared error of graded and continuous concepts. Lower is better.",
    "all_concepts_right": "The share of samples with no wrong concept.",
    "book_coverage": "The share of samples whose true combination of concepts is one that the codebook model "
                     "kept from its training data.",
    "true_concepts": "Accuracy after a perfect expert has corrected every annotated concept.",
    "correction_gain": "How much accuracy rises when every annotated concept is corrected.",
    "true_concepts_complete": "Accuracy with the true concepts, on the samples in which all are annotated.",
    "correction_gain_complete": "The gain from corrections, on the samples in which all are annotated.",
    "wrong_concepts": "Accuracy with the concepts of a sample whose concepts rule the label out. It is "
                      "near 0 if the label follows the concepts.",
    "random_concepts": "Accuracy with the concepts of a random other sample. It is near chance if the label "
                       "follows the concepts.",
    "random_residual": "Accuracy with the side channel of a random other sample. It stays near the task "
                       "accuracy if the side channel adds little.",
}
_FIGURES = {
    "cross_correlation": "The mean absolute correlation of a concept with a unit of the side channel.",
    "club": "An upper estimate of the information that the side channel has of the concepts. 0 is none.",
    "probe_auroc": "How well a small network tells the concepts from the side channel. 0.5 is not at all.",
    "probe_r2": "The share of graded concepts' variance that a small network tells from the side channel.",
    "mean": "The mean of the true values. For a yes-or-no concept it is the share that have it.",
    "accuracy": "The share of answers that are right.",
    "baseline_accuracy": "The accuracy of always giving the same answer.",
    "auroc": "How often a sample with the concept scores higher than one without. 0.5 is a coin toss.",
    "f1": "The harmonic mean of precision and recall.",
    "macro_f1": "F1 averaged over the concept's values.",
    "calibration_error": "How far the stated probabilities lie from how often they come true. 0 is best.",
    "rmse": "The root mean squared error, in the concept's own units.",
    "causal_effect": "How far the label's probabilities move between the concept off and on, from 0 to 1.",
    "changes_label": "The share of samples whose predicted class differs between the concept off and on.",
    "gain": "The rise in accuracy when this concept alone is corrected.",
    "recall": "The share of the class's samples that are found, also called sensitivity.",
    "precision": "The share of the samples given this class that have it, or the positive predictive value.",
    "ctl": "What the predicted concepts say of the label beyond what the true ones say. 0 is nothing.",
    "icl": "What the predicted concepts say of each other beyond what the true ones say. 0 is nothing.",
    "ois": "How differently the predicted and the true concepts foretell each other. 0 is best.",
    "nis": "How well a concept can be told from those that are unrelated to it. About 0.475 is not at all.",
}
_HEADINGS = {
    "Seeds": "How many different random starts the model was trained from.",
    "Folds": "On how many different divisions into training and validation data it was trained.",
    "Runs": "How many trained models are behind the row.",
    "Chance": "What the same answers score in a random order.",
    "Classifier on true concepts": "The accuracy of a classifier that reads the true concepts and no image.",
    "Less": "The model whose accuracy is subtracted.",
    "Pairs": "How many runs of the one model have a run of the other with the same seed and fold.",
    "Effective concepts": "How many concepts have a weight for a class, on average.",
    "Head alone": "Accuracy of the last step, from predicted concepts to label, without the side channel.",
    "On random directions": "Accuracy of such a step on as many meaningless features of the image.",
    "Better than random": "Whether the 95% interval of the concepts' lead lies above 0.",
    "Left out as trained on": "Images that are not scored, because the model trained on identical ones.",
    "Width": "The number of units in the side channel.",
    "Known": "How many of the scored samples are annotated with the concept.",
    "Positives": "How many of those have the concept, or a grade of it above 0.",
    "Trivial baseline": "The best that the same answer for every sample scores.",
    "Rank": "The group with the lowest score is marked. One with too few people is not ranked, and nor is "
            "the group whose value is unknown.",
    "Parameters after the backbone": "Those outside the backbone, which turns an image into features.",
    "FLOPs": "Arithmetic operations for one sample.",
    "Latency (ms)": "The median time for one sample.",
    "Trial": "The number of its setting, and its seed. It names the trial's folder.",
    "Outcome": "A setting is on the Pareto front if no other beats it on one objective without losing on "
               "another. Retrained trials repeat a winner with further seeds after the choice.",
}
# fmt: on


def table_terms(table: Table) -> dict[str, str]:
    """The meaning of each of its headings that needs one."""
    titles = LEAKAGE | PER_CONCEPT | PER_CLASS | CONCEPT_LEAKAGE
    terms = _HEADINGS | {title: _FIGURES[name] for name, title in titles.items() if name in _FIGURES}
    terms |= {metric.title: metric_term(name) for name, metric in METRICS.items()} | dict(table.terms)
    return {heading: terms[heading] for heading in table.headings if heading in terms}


def metric_term(name: str) -> str:
    return _METRICS.get(name, f"The {METRICS[name].meaning}.")


def model_title(config: Mapping[str, Any]) -> str:
    return MODELS.get(config["model.name"], PLUG_IN)[0]


def name_terms(study: Study) -> dict[str, str]:
    """The meaning of each part of the settings' names."""
    terms = {}
    for run in study.runs:
        name = run.config["model.name"]
        terms[short_model_name(name)] = "{}. {}".format(*MODELS.get(name, PLUG_IN))
    for run in study.runs:
        if means := DISENTANGLERS.get(name := run.config.get(DISENTANGLER_KEY, "")):
            terms[f"+ {name}"] = f"The concepts are kept out of the side channel by {means}."
    keys = dict.fromkeys(key for setting in study.settings for key in setting.keys)
    return terms | key_terms(study.runs, keys)


def key_terms(runs: Sequence[Run], keys: Iterable[str]) -> dict[str, str]:
    """The config's own descriptions."""
    described = {"data.features": "The backbone whose cached features it read in place of images."}
    for name in dict.fromkeys(run.config["model.name"] for run in runs):
        described = {key: field.description or "" for key, field in config_keys(name).items()} | described
    return {key: _plain(described[key]) for key in keys if described.get(key)}


def _plain(description: str) -> str:
    description = re.sub(r"\bNull\b", "Left unset, it", description.replace("`", ""))
    return re.sub(r"\bnull\b", "left unset, it", description)
