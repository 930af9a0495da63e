"""All that touches NVRTC, the CUDA driver or a CUDA graph. The chain itself is in cuda_graphs.py."""

import ctypes
import importlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from conceptry.trainer.kernels.cache import SOURCES, cached_build
from conceptry.trainer.kernels.chain import BackendUnavailable

SOURCE = SOURCES / "langevin.cu"
BLOCK_THREADS = 128  # the sources' __launch_bounds__
NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING: no implicit ordering with the default stream
POINTERS = (
    *("key", "sample_ids", "weight", "bias", "scale", "z", "v", "gradient", "z_rounded"),
    *("moves", "drifted", "walked", "out", "usable"),
)


class Arguments(ctypes.Structure):
    """Mirrors Chain in langevin.cu."""

    _fields_ = [
        *((name, ctypes.c_void_p) for name in POINTERS),
        *((name, ctypes.c_int) for name in ("width", "hidden", "steps")),
        *((name, ctypes.c_float) for name in ("drift", "noise_std", "clip")),
    ]


class Compiled(NamedTuple):
    """The kernels' machine code for one architecture, and NVRTC's messages."""

    cubin: bytes
    log: str


def compile_cubin(architecture: str, options: Sequence[str] = (), source: Path = SOURCE) -> Compiled:
    """Compile for an architecture such as sm_90. This needs no GPU, driver or toolkit."""
    nvrtc = _bindings("nvrtc")
    program = _checked(nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], []))
    try:
        flags = [flag.encode() for flag in (f"--gpu-architecture={architecture}", "--std=c++17", *options)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        raw_log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, raw_log))
        log = raw_log.rstrip(b"\0").decode(errors="replace").strip()
        if int(status) != 0:
            raise BackendUnavailable(f"NVRTC cannot compile for {architecture} ({status.name}): {log}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return Compiled(bytes(cubin), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_cubin(architecture: str, source: Path) -> bytes:
    recipe = [source.read_text(encoding="utf-8"), repr(_bindings("nvrtc").nvrtcVersion()[1:])]
    path = cached_build(
        f"{source.stem}-{architecture}", recipe, lambda: compile_cubin(architecture, (), source).cubin
    )
    return path.read_bytes()


class Runtime:
    """A source's kernels on one GPU. They run on torch's current stream, in order with torch's own work."""

    def __init__(self, device: torch.device, source: Path = SOURCE) -> None:
        self.device = device
        self._driver = _bindings("driver")
        self._functions: dict[str, Any] = {}
        cubin = cached_cubin("sm_{}{}".format(*torch.cuda.get_device_capability(device)), source)
        with self.selected():
            # Torch binds the device's primary context to a thread lazily; this makes it do so.
            torch.cuda.synchronize(device)
            self._module = _checked(self._driver.cuModuleLoadData(cubin))

    def selected(self) -> AbstractContextManager[Any]:
        """Every method below must be called within this."""
        return torch.cuda.device(self.device)

    def launch(
        self, kernel: str, arguments: ctypes.Structure, number: int, rows: int, threads_a_row: int
    ) -> None:
        """Every kernel takes a structure and a number, such as the chain's step."""
        if kernel not in self._functions:
            self._functions[kernel] = _checked(
                self._driver.cuModuleGetFunction(self._module, kernel.encode())
            )
        value = ctypes.c_int(number)
        # The driver copies the values behind these pointers before it returns, during capture too.
        pointers = (ctypes.c_void_p * 2)(ctypes.addressof(arguments), ctypes.addressof(value))
        grid, block = (rows, -(-threads_a_row // BLOCK_THREADS), 1), (BLOCK_THREADS, 1, 1)
        stream = self._driver.CUstream(torch.cuda.current_stream(self.device).cuda_stream)
        function = self._functions[kernel]
        _checked(
            self._driver.cuLaunchKernel(function, *grid, *block, 0, stream, ctypes.addressof(pointers), 0)
        )

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Record `enqueue` as a graph, and return the call that replays it. This waits for the GPU."""
        enqueue()  # cuBLAS and the driver set themselves up on first use, which capture forbids
        # Torch keeps one cuBLAS work space for each stream, and frees it with any graph captured there.
        # So each graph has a stream of its own, from outside torch's pool of 32. It is never destroyed,
        # because a later stream could then take its address.
        handle = _checked(self._driver.cuStreamCreate(NON_BLOCKING))
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.ExternalStream(int(handle), self.device)
        # Other threads, such as the loader's and NCCL's, may go on calling CUDA meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            enqueue()
        return graph.replay

    def capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def host_counter(self) -> Tensor:
        """Memory that the GPU can copy to without making the host wait."""
        return torch.zeros((), dtype=torch.int64, device="cpu").pin_memory()


def _bindings(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise BackendUnavailable(
            f"cannot import cuda-bindings ({error}): pip install cuda-bindings"
        ) from error


def _checked(result: tuple[Any, ...]) -> Any:
    """cuda-bindings returns a status, and then the call's value if it has one."""
    status, *values = result
    if int(status) != 0:
        raise RuntimeError(f"CUDA reported {status.name}")
    return values[0] if values else None
