import pytest
import torch

from conceptry.trainer.parts.contract import Intervention
from conceptry.trainer.report.gallery import affine_head
from tests.trainer.evaluation.constructed import WIDTH, make_task, network_of

AFFINE = [
    {"name": "cbm"},
    {"name": "cbm", "hard": True},
    {"name": "crbm", "disentangler": {"name": "iternorm"}},
    {"name": "eecbm"},
    {"name": "cem"},
    {"name": "blackbox"},
]
NOT_AFFINE = [{"name": "cbm", "head_layers": 2}, {"name": "probcbm"}, {"name": "ecbm"}]


def head_of(model):
    torch.manual_seed(0)
    truth = torch.cat([torch.rand(50, 3).round(), 100 + 30 * torch.randn(50, 1)], dim=1)
    network = network_of(make_task(truth, torch.arange(50) % 5, 5, ["binary"] * 3 + ["continuous"]), **model)
    encoding = network.requires_grad_(False).encode(torch.randn(50, WIDTH))
    return network, encoding, truth, affine_head(network, encoding)


@pytest.mark.parametrize("model", AFFINE, ids=str)
def test_slopes_repeat_any_correction(model):
    network, encoding, truth, head = head_of(model)
    mask = torch.rand_like(truth) < 0.5
    replayed = head.logits + torch.einsum("bk,bkc->bc", (truth - head.anchors) * mask, head.slopes)
    expected = network.predict(encoding, Intervention(mask, truth)).label_logits
    torch.testing.assert_close(replayed.float(), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("model", NOT_AFFINE, ids=str)
def test_any_other_head_is_found_out(model):
    assert head_of(model)[-1] is None
