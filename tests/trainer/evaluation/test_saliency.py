import pytest
import torch
from scipy.stats import spearmanr

from conceptry.shards.images.settings import Preprocessing
from conceptry.trainer.backbones.backbone import BackboneConfig
from conceptry.trainer.evaluation.saliency import concept_maps, likeliest
from conceptry.trainer.network.network import Network, NetworkConfig
from tests.trainer.evaluation.constructed import make_task


def network_on(backbone, size, model="cbm"):
    torch.manual_seed(0)
    config = NetworkConfig(
        model={"name": model},
        task=make_task(torch.rand(9, 3).round(), torch.arange(9) % 2, 2),
        preprocessing=Preprocessing(image_size=size),
        backbone=BackboneConfig(name=backbone, pretrained=False),
    )
    network, pixels = Network(config), torch.rand(6, 3, size // 16, size // 16).repeat_interleave(16, 2)
    pixels = pixels.repeat_interleave(16, 3)
    network.encode(pixels)  # moves the standardiser off 0 and 1
    return network.eval(), pixels


def maps_of(network, pixels):
    return concept_maps(network, pixels, likeliest(network, 3)).maps


@pytest.mark.parametrize("model", ["cbm", "blackbox"])
def test_a_linear_concept_layers_map_averages_to_its_logit(model):
    network, pixels = network_on("test_resnet", 96, model)
    constant = network.model.encode(
        network.standardizer(torch.zeros(1, network.backbone.width))
    ).concept_logits
    maps = maps_of(network, pixels)
    assert maps.shape == (6, 3, 3, 3)
    torch.testing.assert_close(maps.mean((2, 3)) + constant, network.encode(pixels).concept_logits)
    assert "forward_features" not in vars(network.backbone.body)


def test_a_vits_map_is_the_rollout_of_whole_matrices():
    network, pixels = network_on("test_vit", 64)
    found, attentions = maps_of(network, pixels), []
    for block in network.backbone.body.blocks:
        assert block.attn.fused_attn
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(lambda _layer, _inputs, output: attentions.append(output))
    logit, rollout = network.double().encode(pixels[:1].double()).concept_logits[0, 2], torch.eye(17).double()
    for attention, gradient in zip(attentions, torch.autograd.grad(logit, attentions), strict=True):
        rollout = rollout + (attention * gradient)[0].clamp(min=0).mean(0) @ rollout
    torch.testing.assert_close(found[0, 2].flatten().double(), rollout[0, 1:], rtol=1e-3, atol=1e-8)


@pytest.mark.parametrize(("backbone", "size"), [("test_resnet", 160), ("test_vit", 96)])
def test_maps_do_not_survive_redrawn_weights(backbone, size):
    network, pixels = network_on(backbone, size)
    first, correlations = maps_of(network, pixels).flatten(0, 1).flatten(1), []
    for part in (network.model, network.backbone):
        for layer in part.modules():
            if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
                layer.reset_parameters()
        again = maps_of(network, pixels).flatten(0, 1).flatten(1)
        correlations.append(
            sum(spearmanr(*pair).statistic for pair in zip(first, again, strict=True)) / len(first)
        )
    assert correlations[0] < 0.5
    assert abs(correlations[1]) < 0.2
