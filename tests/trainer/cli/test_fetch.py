"""`conceptry fetch` against a stand-in for the model hub, and the nodes that have none."""

import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import timm
import torch
from safetensors.torch import save

from conceptry.trainer.runs.folder import RunFolder
from tests.running import installed_conceptry

pytestmark = pytest.mark.slow
BACKBONE = ["backbone.name=test_resnet.r160_in1k", "backbone.pretrained=true", "backbone.frozen=true"]


def test_the_error_names_the_command_after_which_training_needs_no_hub(digits, tmp_path):
    """The hub's client reads its variables as it is imported, so each command needs a new Python."""
    state, asked = timm.create_model("test_resnet").state_dict(), []
    weights = save(state)

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_response(200 if self.path.endswith("/model.safetensors") else 404)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", hashlib.sha256(weights).hexdigest())
            self.send_header("Content-Length", str(len(weights)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(weights)

    train = ["train", "digits-cbm", *BACKBONE, "train.max_steps=1", "train.tensorboard_extras=false"]
    train.append(f"data.path={digits}")
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        online = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        online |= {"HF_HOME": str(tmp_path / "hub"), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        offline = online | {"HF_HUB_OFFLINE": "1"}
        refusal = installed_conceptry(*train, status=2, cwd=tmp_path, env=offline).stderr
        assert f"`conceptry fetch {BACKBONE[0]}`" in refusal
        fetched = installed_conceptry("fetch", "digits-cbm", *BACKBONE, env=online)
        assert str(tmp_path / "hub") in fetched.stdout
        asked.clear()
        installed_conceptry(*train, cwd=tmp_path, env=online)
        hub.shutdown()
    assert asked == []
    trained = RunFolder(tmp_path / "runs/digits-cbm").network().backbone.body
    assert torch.equal(trained.conv1[0].weight, state["conv1.0.weight"])
