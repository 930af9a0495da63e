"""Parameter groups, and learning rates as a pure function of the step."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import nn

from conceptry.trainer.config.schema import TrainConfig
from conceptry.trainer.network.network import Network


def build_optimizer(network: Network, config: TrainConfig) -> torch.optim.Optimizer:
    members: dict[tuple[str, bool], list[nn.Parameter]] = defaultdict(list)
    backbone = network.backbone
    spared = {f"backbone.{name}" for name in config.undecayed(backbone)} if backbone else set()
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            members[role_of(name), parameter.ndim > 1 and name not in spared].append(parameter)
    groups = [
        {"params": parameters, "role": role, "weight_decay": config.weight_decay if decays else 0.0}
        for (role, decays), parameters in members.items()
    ]
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups, lr=config.lr, momentum=config.momentum, fused=True)
    return torch.optim.AdamW(groups, config.lr, (config.momentum, 0.999), config.adam_eps, fused=True)


def role_of(parameter_name: str) -> str:
    path = parameter_name.split(".")
    if path[0] == "backbone":
        return "backbone"
    return "head" if {"head", "critic"} & set(path) else "encoder"


@dataclass(frozen=True)
class Schedule:
    """With `encoder_steps`, the encoder and then the head each run through a schedule of their own."""

    config: TrainConfig
    total_steps: int
    encoder_steps: int = 0

    def rates(self, step: int, cuts: int = 0) -> dict[str, float]:
        config = self.config
        encoder = self._factor(step, 0, self.encoder_steps or self.total_steps) * 0.1**cuts
        head = self._factor(step, self.encoder_steps, self.total_steps) * 0.1**cuts
        return {
            "encoder": encoder * config.lr,
            "backbone": encoder * (config.lr if config.backbone_lr is None else config.backbone_lr),
            "head": head * (config.lr if config.head_lr is None else config.head_lr),
        }

    def _factor(self, step: int, start: int, stop: int) -> float:
        if not start <= step < stop:
            return 0.0
        done = (step - start) / (stop - start)
        warmup = min(1.0, (step - start + 1) / (self.config.warmup_steps + 1))
        match self.config.schedule:
            case "cosine":
                return warmup * (1 + math.cos(math.pi * done)) / 2
            case "linear":
                return warmup * (1 - done)
            case "step":
                return warmup * 0.1 ** int(3 * done)
            case "constant" | "plateau":
                return warmup
