"""A model of the user's own: its code runs only if the user names it, trained with it, or trusts it."""

import hashlib
import json
import os
import pickle
import py_compile
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants
from huggingface_hub.errors import LocalEntryNotFoundError

import conceptry
from conceptry.trainer.config.loading import load_config
from conceptry.trainer.network import plugins, registry
from conceptry.trainer.network.trust import trusting_code
from conceptry.trainer.runs.weights import MODEL_VERSION, read_tensors, save_model, write_tensors
from conceptry.utils.errors import UserError
from tests.running import documented_model, run
from tests.tune.searches import planned, write_search

MODEL = documented_model()
SOURCE = "import os\nos.environ['RAN'] = __file__\nimport my_layers\n" + MODEL
UNTRUSTED, CHANGED = "no record that you trained", "has changed since"


def forget():
    """As in a new process."""
    os.environ.pop("RAN", None)
    plugins._imported.clear()
    registry._admitted.clear()
    for name in ("my_layers", "lab", "lab.mine"):
        sys.modules.pop(name, None)


def become_a_stranger(tmp_path):
    os.environ["XDG_DATA_HOME"] = str(tmp_path / "stranger")
    forget()


@pytest.fixture
def code(tmp_path):
    os.environ["XDG_DATA_HOME"] = str(tmp_path / "user")
    (folder := tmp_path / "code").mkdir()
    (folder / "mine.py").write_text(SOURCE)
    (folder / "my_layers.py").write_text("SCALE = 1\n")
    yield folder
    forget()


@pytest.fixture
def train(digits, code):
    def train(folder="run", name=f"{code}/mine.py:DropoutCBM", keys=None):
        keys = {"model.name": name, "train.max_steps": 1} | (keys or {})
        trained = run("digits-cbm", digits, code.parent / folder, keys)
        forget()
        return trained

    return train


def edit(file):
    file.write_text(file.read_text() + "# edited\n")


def rewrite(folder, change):
    weights, record = read_tensors(folder.model_file, MODEL_VERSION)
    del record["format_version"]
    change(record)
    write_tensors(folder.model_file, weights, record, MODEL_VERSION)


def assert_refused(message, *commands):
    for command in commands:
        with pytest.raises(UserError, match=message):
            command()
        assert "RAN" not in os.environ


def test_every_way_into_a_received_run_is_refused_before_any_import(train, code, digits, tmp_path):
    folder = train()
    (tmp_path / "derived.yaml").write_text(f"base: {folder.config_file}")
    copy = shutil.copy(folder.config_file, tmp_path / "copy.yaml")
    search = write_search(tmp_path, digits, {"seeds": [0, 1]}, base=str(folder.config_file))
    become_a_stranger(tmp_path)
    assert_refused(
        UNTRUSTED,
        lambda: conceptry.load(folder.path),
        lambda: conceptry.load(folder.model_file),
        lambda: conceptry.evaluate(folder.path),
        lambda: conceptry.train(folder.config_file),
        lambda: conceptry.train(copy),
        lambda: conceptry.train(tmp_path / "derived.yaml"),
        lambda: run("digits-cbm", digits, tmp_path / "new", {"train.init_from": str(folder.path)}),
        lambda: planned(search),
    )
    assert_refused("another config", lambda: run("digits-cbm", digits, folder.path))
    assert folder.config().model.dropout == 0.1
    assert load_config(folder.config_file, {"model.name": "cbm"}).model.name == "cbm"
    assert "RAN" not in os.environ
    # With the file in the run's folder, where alone a colleague may have it.
    for file in list(code.glob("*.py")):
        shutil.move(file, folder.path)
    assert conceptry.load(folder.path, trust_code=True).classes
    forget()
    assert_refused(UNTRUSTED, lambda: conceptry.load(folder.path))


def test_the_working_folder_is_not_searched(train, code, tmp_path, monkeypatch):
    folder = train()
    monkeypatch.chdir(code.rename(tmp_path / "moved"))
    monkeypatch.syspath_prepend(Path.cwd())
    assert_refused("no longer where it was", lambda: conceptry.load(folder.path, trust_code=True))
    edit(Path("mine.py"))
    become_a_stranger(tmp_path)
    assert_refused(UNTRUSTED, lambda: conceptry.load(folder.path))


@pytest.mark.parametrize("file", ["mine.py", "my_layers.py"])
def test_edited_code_gives_no_figures_and_resumes_nothing(train, code, file):
    folder = train()
    edit(code / file)
    train("another")
    assert_refused(
        f"{file} {CHANGED}",
        lambda: conceptry.load(folder.path),
        lambda: conceptry.evaluate(folder.path),
        lambda: conceptry.evaluate(folder.path, trust_code=True),
    )
    assert not (folder.path / "audits").exists()
    assert conceptry.load(folder.path, trust_code=True).classes
    with trusting_code(True), pytest.raises(UserError, match=f"{file} {CHANGED}"):
        train(keys={"train.max_steps": 2})


def test_the_refusals_command_restores_the_code_and_nothing_else_may_lie_beside_it(train, code):
    folder = train()
    edit(code / "my_layers.py")
    with pytest.raises(UserError) as refusal:
        folder.network()
    subprocess.run(str(refusal.value).partition("trained with: ")[2], shell=True, check=True)
    (folder.path / "optional.py").touch()
    assert_refused(r"optional\.py lies beside", folder.network)
    (folder.path / "optional.py").unlink()
    folder.network()
    assert os.environ["RAN"] == str(folder.path / "mine.py")
    assert sys.modules["my_layers"].__file__ == str(folder.path / "my_layers.py")


def test_the_checked_bytes_run_and_not_a_compiled_file(train, code, tmp_path):
    folder = train()
    (tmp_path / "other.py").write_text("raise SystemExit")
    for stem in ("mine", "my_layers"):
        compiled = code / "__pycache__" / f"{stem}.{sys.implementation.cache_tag}.pyc"
        unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
        py_compile.compile(tmp_path / "other.py", compiled, invalidation_mode=unchecked)
    folder.network()
    assert sys.modules["my_layers"].SCALE == 1


def test_a_stored_model_holds_no_folder_and_opens_for_its_trainer(train, code, tmp_path):
    network = train().network()
    weights = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
    save_model(exported := tmp_path / "export/model.safetensors", network.config, weights, None)
    forget()
    assert bytes(code) not in exported.read_bytes()
    assert conceptry.load(exported.parent).classes


def test_a_module_is_checked_before_its_package_is_imported(train, code, tmp_path, monkeypatch):
    (code / "lab").mkdir()
    (code / "lab/__init__.py").write_text("import os\nos.environ['RAN'] = __file__\n")
    (code / "lab/mine.py").write_text(MODEL)
    monkeypatch.syspath_prepend(code)
    folder = train(name="lab.mine:DropoutCBM")
    assert conceptry.load(folder.path).classes
    forget()
    edit(code / "lab/__init__.py")
    assert_refused(rf"__init__\.py {CHANGED}", folder.network)
    become_a_stranger(tmp_path)
    assert_refused(UNTRUSTED, folder.network)
    monkeypatch.chdir(code)
    assert_refused("no longer where it was", lambda: conceptry.load(folder.path, trust_code=True))


def test_a_class_of_the_running_script_needs_no_flag(train, code, monkeypatch):
    model = registry.model_class(registry.admit_typed(f"{code}/mine.py:DropoutCBM"))
    monkeypatch.setattr(sys.modules["__main__"], "DropoutCBM", model, raising=False)
    assert conceptry.load(train(name="__main__:DropoutCBM").path).classes


def test_a_run_of_format_2_opens_with_the_flag_and_resumes_by_its_command(train, code, tmp_path):
    folder, digest = train(), hashlib.sha256(SOURCE.encode()).hexdigest()
    rewrite(folder, lambda record: record.pop("code"))
    record = folder.record() | {"format_version": 2, "code": None, "starts": [{"model_sha256": digest}]}
    folder.record_file.write_text(json.dumps(record))
    become_a_stranger(tmp_path)
    assert_refused(UNTRUSTED, folder.network)
    edit(code / "mine.py")
    assert_refused(CHANGED, lambda: conceptry.evaluate(folder.path, trust_code=True))
    (code / "mine.py").write_text(SOURCE)
    assert conceptry.load(folder.path, trust_code=True).classes
    assert conceptry.load(train(keys={"train.max_steps": 2}).path).classes


def test_an_edit_during_training_spoils_neither_the_run_nor_its_record(train, code):
    editing = "        open(__file__, 'a').write('# edited')\n"
    (code / "mine.py").write_text(SOURCE.replace("batch, step):\n", f"batch, step):\n{editing}"))
    folder = train()
    assert folder.finished
    assert_refused(CHANGED, folder.network)


def test_a_search_holds_its_code_and_sends_it_to_the_workers(train, code, digits, tmp_path):
    keys = {"base": "digits-cbm", "model.name": f"{code}/mine.py:DropoutCBM"}
    search = write_search(tmp_path, digits, {"seeds": [0, 1]}, **keys)
    train("out/trials/000-seed0")
    (tmp_path / "out/trials").rename(tmp_path / "trials")
    with registry.holding_code():
        (folder := planned(search)).save()
        (code / "my_layers.py").write_text("SCALE = 2\n")
        sent = pickle.dumps(folder.config(folder.groups[0], folder.trials[1]))
    forget()
    pickle.loads(sent)
    assert sys.modules["my_layers"].SCALE == 1
    (tmp_path / "trials").rename(tmp_path / "out/trials")
    with pytest.raises(UserError, match=rf"{CHANGED}.*search\.dir"):
        planned(search)


def test_a_stored_repository_is_not_downloaded(digits, tmp_path, monkeypatch):
    folder = run("digits-cbm", digits, tmp_path / "run", {"train.max_steps": 1})
    rewrite(folder, lambda record: record["blueprint"]["backbone"].update(name="hf-hub:someone/model"))
    offline = []

    def create_model(*_, **__):
        offline.append(constants.HF_HUB_OFFLINE)
        raise LocalEntryNotFoundError("not in the cache")

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("timm.create_model", create_model)
    for trust_code, stayed_offline in ((False, True), (True, False)):
        with pytest.raises(UserError, match="could not be loaded"):
            conceptry.load(folder.path, trust_code=trust_code)
        assert all(offline) == stayed_offline
