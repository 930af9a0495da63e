"""Runs a shell script on the login node of a real two-node cluster."""

import os
import subprocess

from tests.running import CONCEPTRY, ROOT, WITH_SLURM, require

PRELUDE = """
set -euo pipefail
submit() { sbatch --parsable --nodes=2 --ntasks-per-node=1 "$@"; }
finish() { while [[ -n $(squeue -h -j "$1" -o %T) ]]; do sleep 0.2; done; scontrol show job "$1" > "job-$1"; }
await() { for _ in {1..6000}; do compgen -G "$1" > /dev/null && return; sleep 0.05; done; return 1; }
"""


def on_cluster(script, folder, **variables):
    require("slurmctld", "munged", "ip", root=True)
    # Without these the script has to find the environment from its own place.
    unset = ("VIRTUAL_ENV", "OMP_NUM_THREADS")
    environment = {key: value for key, value in os.environ.items() if key not in unset}
    environment |= {"PATH": "/usr/bin:/bin", "TRAIN": str(ROOT / "slurm/train.sh"), "CONCEPTRY": CONCEPTRY}
    if not CONCEPTRY.startswith(str(ROOT / ".venv")):
        environment["CONCEPTRY_PYTHON"] = CONCEPTRY.removesuffix("conceptry") + "python"
    environment |= variables
    for name in ("conceptry", "trainer", "tune", "shards", "torch"):  # a job must import none of the user's
        (folder / f"{name}.py").write_text(f"raise SystemExit('imported {name}.py')")
    command = [WITH_SLURM, "bash", "-c", PRELUDE + script]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=550)
    logs = "".join(path.read_text() for path in sorted(folder.glob("slurm-*.out")))
    assert result.returncode == 0, result.stderr + logs
    return logs
