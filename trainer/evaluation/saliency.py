"""Where in an image each concept is seen: Grad-CAM on a grid of features, and for a ViT that reads its class
token, attention weighted by its gradient (Chefer et al. 2021)."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from conceptry.trainer.backbones.backbone import TINY
from conceptry.trainer.network.network import Network
from conceptry.utils.errors import UserError
from conceptry.utils.process import patched

Choice = Callable[[Tensor], Tensor]  # from the concepts' values (B, K) to the columns to draw (B, J)


class Maps(NamedTuple):
    """Saliency maps of J concepts for each image, with those concepts' columns and all concepts' values."""

    maps: Tensor  # (B, J, rows, columns); above 0 where the image speaks for the concept
    columns: Tensor  # (B, J)
    values: Tensor  # (B, K)


def likeliest(network: Network, count: int) -> Choice:
    """Each concept once, with a categorical one at its likeliest value. All of them keep their order."""
    attributes = network.config.task.attributes

    def choose(values: Tensor) -> Tensor:
        places = [torch.tensor(attribute.columns, device=values.device) for attribute in attributes]
        columns = torch.stack([candidates[values[:, candidates].argmax(1)] for candidates in places], 1)
        if len(attributes) <= count:
            return columns
        return columns.gather(1, values.gather(1, columns).topk(count, 1).indices)

    return choose


def by_attention(network: Network) -> bool:
    """The last patch tokens do not reach a class token's output, so their own map would be 0."""
    return getattr(network.backbone and network.backbone.body, "global_pool", None) == "token"


def concept_maps(network: Network, pixels: Tensor, choose: Choice) -> Maps:
    """`network` is in evaluation mode, so no row's gradient reaches another."""
    if network.backbone is None:
        raise UserError("The model takes your own embeddings, so there is no image to draw on.")
    body: Any = network.backbone.body
    attention = by_attention(network)
    with (
        torch.enable_grad(),
        patched(network.backbone, precision="fp32"),
        _watched(network, attention) as seen,
    ):
        pixels = (pixels if pixels.is_floating_point() else pixels / 255).detach().requires_grad_(attention)
        logits = network.model.marginal_logits(network.encode(pixels).concept_logits)
        values = network.model.concepts.values(logits.detach())
        columns, maps = choose(values), []
        if not (seen and logits.requires_grad):
            raise UserError(
                f"No map can be drawn for {network.config.model.name} on {network.backbone.config.name}."
            )
        for chosen in logits.gather(1, columns).sum(0):
            gradients = torch.autograd.grad(chosen, seen, retain_graph=True)
            relevance = [gradient * tensor.detach() for gradient, tensor in zip(gradients, seen, strict=True)]
            maps.append(
                _on_grid(body, _rolled_out(relevance)) if attention else _grad_cam(body, relevance[0])
            )
    return Maps(torch.stack(maps, 1), columns, values)


@contextmanager
def _watched(network: Network, attention: bool) -> Iterator[list[Tensor]]:
    """Collects every block's attention, or else the last grid of features."""
    assert network.backbone is not None
    body: Any = network.backbone.body
    seen: list[Tensor] = []

    def keep(grid: Tensor) -> Tensor:
        seen.append(grid if attention else grid.detach().requires_grad_())
        return seen[-1]

    def hook(layer: nn.Module) -> None:
        stack.enter_context(layer.register_forward_hook(lambda _layer, _inputs, output: keep(output)))

    with ExitStack() as stack:
        if attention:
            for block in getattr(body, "blocks", ()):
                if hasattr(layer := getattr(block, "attn", None), "fused_attn"):
                    stack.enter_context(patched(layer, fused_attn=False))
                    hook(block.attn.attn_drop)
        elif network.backbone.config.name == TINY:
            hook(body[3])
        elif hasattr(body, "forward_features"):
            features = body.forward_features
            body.forward_features = lambda *given, **options: keep(features(*given, **options))
            stack.callback(delattr, body, "forward_features")
        yield seen


def _grad_cam(body: nn.Module, relevance: Tensor) -> Tensor:
    """Scaled so that a linear concept layer's map averages to its logit, less a constant."""
    if relevance.ndim == 3:
        cells = _on_grid(body, relevance.sum(2))
    else:
        cells = relevance.sum(3 if getattr(body, "output_fmt", "") == "NHWC" else 1)
    return cells * cells[0].numel()


def _rolled_out(relevance: list[Tensor]) -> Tensor:
    """The class token's row of R ← R + mean(max(0, A ⊙ ∇A))·R. From the last block, a row suffices."""
    row = torch.zeros_like(relevance[0][:, :1, 0])
    row[:, :, 0] = 1
    for block in reversed(relevance):
        row = row + row @ block.clamp(min=0).mean(1)
    return row[:, 0]


def _on_grid(body: nn.Module, tokens: Tensor) -> Tensor:
    patches = tokens[:, getattr(body, "num_prefix_tokens", 0) :]
    if (side := math.isqrt(patches.shape[1])) ** 2 != patches.shape[1]:
        raise UserError(f"The backbone's {patches.shape[1]} tokens form no square, so no map can be drawn.")
    return patches.unflatten(1, (side, side))
