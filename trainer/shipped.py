"""Where the presets and SLURM scripts lie. In a checkout, these are links to the folders at its top."""

from importlib import resources
from pathlib import Path

CONFIGS = Path(str(resources.files("conceptry") / "configs")).resolve()
SLURM = Path(str(resources.files("conceptry") / "slurm")).resolve()
