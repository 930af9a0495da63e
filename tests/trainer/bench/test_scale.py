import json

import pytest

from conceptry.trainer.network.registry import BUILT_IN
from tests.running import conceptry

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def counted():
    return json.loads(conceptry("bench", "scale", "--json").stdout)


def test_grouped_batch_norm_moves_the_bytes_of_plain_in_few_launches(counted):
    plain, grouped = counted["batch_norm"]
    assert plain["operations"] < grouped["operations"] <= 1000
    assert plain["bytes"] < grouped["bytes"] <= 1.1 * plain["bytes"]


def test_no_models_work_grows_with_the_cluster(counted):
    rows = counted["rows"]
    alone, many = ({row["case"]: row for row in rows if row["ranks"] == ranks} for ranks in (1, 64))
    assert alone.keys() == many.keys() >= {*BUILT_IN, "crbm-sealed", "eecbm-sealed"}
    for case, row in many.items():
        assert alone[case]["flops"] <= row["flops"] <= 1.01 * alone[case]["flops"]
        assert alone[case]["bytes"] == 0 < row["gradient_bytes"] < row["bytes"]
    # ResNet-50 is known to have 23.5 million weights and 4.09 billion multiply-adds, thrice with gradients.
    assert alone["cbm"]["flops"] == pytest.approx(128 * 3 * 2 * 4.09e9, rel=0.02)
    assert many["cbm"]["bytes"] == pytest.approx(4 * 23.5e6, rel=0.02)
