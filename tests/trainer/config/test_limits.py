import pytest

from conceptry.trainer.config.documents import parse_overrides
from conceptry.trainer.config.loading import load_config
from conceptry.tune.spec import load_spec
from conceptry.utils.errors import UserError
from tests.running import run

BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(9))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(2000))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x: &a {y: *a}", "inside its own anchor"),
        (BOMB, "limit of 50,000 values"),
        (CHAIN, "limit of 32 levels"),
        ("x: " + "[" * 5000, "limit of 32 levels"),
        ("#" * 2**21, "limit of 1,048,576 bytes"),
        ("x: 2024-13-01", "not valid YAML"),
    ],
    ids=range(6),
)
@pytest.mark.parametrize("load", [load_config, load_spec])
def test_a_file_past_a_limit_is_refused(tmp_path, text, message, load):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load(tmp_path / "a.yaml")


def test_ordinary_aliases_work_and_the_command_line_has_the_same_limits(tmp_path):
    (tmp_path / "a.yaml").write_text("base: digits-cbm\nbackbone: {mean: &half [0.5, 0.5, 0.5], std: *half}")
    assert load_config(tmp_path / "a.yaml").backbone.std == (0.5, 0.5, 0.5)
    with pytest.raises(UserError, match="limit of 32 levels"):
        parse_overrides(["data.concepts=" + "[" * 3000 + "]" * 3000])
    axes = {f"search.space.train.{key}": list(range(1, 200)) for key in ("epochs", "max_steps", "patience")}
    with pytest.raises(UserError, match="past the limit of 100,000"):
        load_spec("digits", axes)


@pytest.mark.parametrize(
    ("model", "values", "message"),
    [
        ("crbm", {"model.residual_size": 10**8}, "less than or equal to 65536"),
        ("eecbm", {"model.langevin.steps": 10**9}, "less than or equal to 10000"),
        ("cbm", {"data.image_size": 10**6}, "less than or equal to 8192"),
        ("cbm", {"data.fold": "6/5"}, "should be K/N"),
        ("cbm", {"model.head_size": 60_000, "model.head_layers": 3}, "past the limit of 2,000,000,000"),
        ("eecbm", {"model.feature_size": 60_000}, "past the limit of 2,000,000,000"),
    ],
)
def test_a_value_past_a_limit_is_refused(digits, tmp_path, model, values, message):
    with pytest.raises(UserError, match=message):
        run(f"digits-{model}", digits, tmp_path, values)
