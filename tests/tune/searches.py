"""Small searches for tests, and ways to read and to stand in for what their trials leave."""

import csv
import json
import re
import subprocess
import sys

import yaml

from conceptry.trainer.metrics.table import METRICS
from conceptry.tune.run import prepare
from conceptry.tune.spec import load_spec
from tests.running import ROOT

TRACE = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind", "-o", "network"]
LOOPBACK = {"127.0.0.1", "::1"}


def write_search(folder, data, search, **config):
    """A search of a CRBM on the digits, whose output goes to `folder / "out"`."""
    document = {
        "base": "digits-crbm",
        "data.path": str(data),
        "train.device": "cpu",
        **config,
        "search": {"dir": str(folder / "out"), **search},
    }
    path = folder / "search.yaml"
    path.write_text(yaml.safe_dump(document, sort_keys=False))
    return path


def planned(path, overrides=None):
    """The search's folder with its settings proposed, and no trial run."""
    folder = prepare(load_spec(path, overrides))
    with folder.opened():
        return folder


def finish(trial, val, test=None):
    """Leaves the two files by which a run counts as finished, with these scores."""
    trial.run.path.mkdir(parents=True, exist_ok=True)
    trial.run.record_file.write_text('{"format_version": 1}')
    undefined = dict.fromkeys(METRICS)
    metrics = {"format_version": 1, "val": undefined | val, "test": undefined | (test or val)}
    trial.run.metrics_file.write_text(json.dumps(metrics))
    trial.load()


def rows(folder, name="results.csv"):
    with (folder / name).open(newline="") as file:
        return list(csv.DictReader(file))


def starts(folder, trial):
    return json.loads((folder / "trials" / trial / "run.json").read_text())["starts"]


def run_traced(folder, *command):
    """With warm commands. Their server starts under the trace, so that its forks are followed too."""
    server = ["env", "-C", ROOT, sys.executable, "-m", "tests.tools.warm_commands"]
    subprocess.run([*TRACE, *server, "env", "-C", folder, *command], cwd=folder, check=True)


def network_calls(folder):
    """(call, address, port) for each internet socket of a command that was traced there."""
    pattern = r'(bind|connect)\(\d+, \{sa_family=AF_INET6?, \w+=htons\((\d+)\)[^"]*"([^"]+)"'
    found = re.findall(pattern, (folder / "network").read_text())
    return [(call, address.removeprefix("::ffff:"), int(port)) for call, port, address in found]
