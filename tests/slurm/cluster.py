"""Runs a shell script on the login node of a real two-node cluster."""

import os

from tests.running import ROOT, WITH_SLURM, require
from tests.warm import with_warm_commands

PRELUDE = """
set -euo pipefail
submit() { sbatch --parsable --nodes=2 --ntasks-per-node=1 "$@"; }
finish() { while [[ -n $(squeue -h -j "$1" -o %T) ]]; do sleep 0.2; done; scontrol show job "$1" > "job-$1"; }
await() { for _ in {1..6000}; do compgen -G "$1" > /dev/null && return; sleep 0.05; done; return 1; }
"""


def on_cluster(script, folder, **variables):
    """A job's Python is warm, unless the job is given another or exports no variable."""
    require("slurmctld", "munged", "ip", root=True)
    unset = ("VIRTUAL_ENV", "OMP_NUM_THREADS")
    environment = {key: value for key, value in os.environ.items() if key not in unset}
    environment |= {"PATH": "/usr/bin:/bin", "TRAIN": str(ROOT / "slurm/train.sh"), "CONCEPTRY": "conceptry"}
    for name in ("conceptry", "trainer", "tune", "shards", "torch"):  # a job must import none of the user's
        (folder / f"{name}.py").write_text(f"raise SystemExit('imported {name}.py')")
    try:
        with_warm_commands(
            WITH_SLURM, "bash", "-c", PRELUDE + script, cwd=folder, env=environment | variables
        )
    finally:
        print(logs := "".join(path.read_text() for path in sorted(folder.glob("slurm-*.out"))))
    return logs
