"""The native CPU back end: langevin.cpp, compiled on first use for this processor and called by ctypes."""

import ctypes
import math
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from conceptry.trainer.internals.torch import NATIVE_LIBRARY
from conceptry.trainer.kernels.cache import SOURCES, cached_build
from conceptry.trainer.kernels.chain import (
    MAX_INFLATION,
    BackendUnavailable,
    ChainSettings,
    EnergyWeights,
    Form,
)

# Named instruction sets, never -march=native: one cache serves every kind of node in a cluster.
ISA_FLAGS = {"avx512": ["-mavx512f", "-mavx512dq", "-mfma"], "avx2": ["-mavx2", "-mfma"], "portable": []}
COMMON_FLAGS = [
    *("-std=c++17", "-O2", "-shared", "-fPIC", "-pthread"),
    *("-ffp-contract=fast", "-fno-math-errno", "-fno-exceptions"),
]
SOURCE_NAMES = ("langevin.cpp", "cpu_product.h", "cpu_math.h")
_FELL_BACK, _OUT_OF_MEMORY = 1, 2


class _Job(ctypes.Structure):
    """Mirrors Job in langevin.cpp."""

    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("z", "weight", "bias", "scale", "sample_ids", "out", "pool")),
        ("key", ctypes.c_uint64),
        *((name, ctypes.c_int64) for name in ("rows", "width", "hidden", "steps", "threads", "hidden_form")),
        *(
            (name, ctypes.c_float)
            for name in ("inverse_concepts", "drift", "noise_std", "clip", "max_inflation")
        ),
    ]


class CpuChain:
    """A `Chain` that is one call of the compiled kernel. `isa` names a variant, by default the fastest."""

    def __init__(self, settings: ChainSettings, isa: str | None = None) -> None:
        self.settings = settings
        self.fallbacks = 0
        self.pool = _torch_thread_pool()
        library = _library(isa or supported_isas()[0])
        try:
            self._kernel = ctypes.CDLL(str(library)).langevin_chain
        except OSError as error:
            raise BackendUnavailable(
                f"cannot load the CPU kernel ({error}); set CONCEPTRY_CACHE to a folder without noexec"
            ) from error

    def run(self, z: Tensor, weights: EnergyWeights, key: int, sample_ids: Tensor, form: Form) -> Tensor:
        settings, out = self.settings, torch.empty_like(z)
        job = _Job(
            *(tensor.data_ptr() for tensor in (z, *weights[:3], sample_ids, out)),
            pool=self.pool,
            key=key,
            rows=z.shape[0],
            width=z.shape[1],
            hidden=len(weights.weight),
            steps=settings.steps,
            threads=torch.get_num_threads(),
            hidden_form=form == "hidden",
            inverse_concepts=1 / weights.concepts,
            drift=settings.drift,
            noise_std=settings.noise_std,
            clip=settings.clip or math.inf,
            max_inflation=MAX_INFLATION,
        )
        status = self._kernel(ctypes.byref(job))
        if status == _OUT_OF_MEMORY:
            raise MemoryError("the CPU Langevin kernel could not allocate its work space")
        self.fallbacks += status == _FELL_BACK
        return out


def supported_isas() -> list[str]:
    """The variants that this processor runs, fastest first. ATEN_CPU_CAPABILITY caps them, as for torch."""
    names, best = list(ISA_FLAGS), torch.backends.cpu.get_cpu_capability().lower()
    return names[names.index(best) :] if best in names else ["portable"]


def compile_library(source: Path, flags: Sequence[str]) -> bytes:
    """A shared library, from the compiler that CXX names or else the system's."""
    installed = next(filter(None, map(shutil.which, ("c++", "g++", "clang++"))), None)
    compiler = shlex.split(os.environ.get("CXX", "")) or ([installed] if installed else [])
    if not compiler:
        raise BackendUnavailable("no C++ compiler was found: install g++ or clang++, or set CXX")
    try:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "library.so")
            command = [*compiler, *COMMON_FLAGS, *flags, str(source), "-o", str(output)]
            result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
            if result.returncode != 0:
                raise BackendUnavailable(f"{shlex.join(command)} failed: {result.stderr.strip()[-2000:]}")
            return output.read_bytes()
    except OSError as error:
        raise BackendUnavailable(f"cannot compile with {shlex.join(compiler)}: {error}") from error


def _library(isa: str) -> Path:
    # The compiler's version is left out, so that a node with no compiler can use a login node's build.
    target = [platform.system(), platform.machine(), *platform.libc_ver(), os.environ.get("CXX", "")]
    sources = [(SOURCES / name).read_text(encoding="utf-8") for name in SOURCE_NAMES]
    return cached_build(
        f"langevin-{isa}",
        [*target, *COMMON_FLAGS, *ISA_FLAGS[isa], *sources],
        lambda: compile_library(SOURCES / SOURCE_NAMES[0], ISA_FLAGS[isa]),
    )


def _torch_thread_pool() -> int | None:
    """The entry point of torch's OpenMP runtime, if it has one. Linking our own could load a second."""
    try:
        return ctypes.cast(ctypes.CDLL(NATIVE_LIBRARY).GOMP_parallel, ctypes.c_void_p).value
    except (AttributeError, OSError):
        return None
