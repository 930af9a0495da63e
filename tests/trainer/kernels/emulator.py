"""A stand-in for the CUDA driver and torch.cuda, under which the real launch code drives the real source."""

import ctypes
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from conceptry.trainer.kernels import cuda_runtime
from conceptry.trainer.kernels.cache import SOURCES, cached_build
from conceptry.trainer.kernels.cpu import compile_library

SHIM = Path(__file__).with_name("cuda_on_host.cpp")
SUCCESS = 0


def host_library(source_folder=SOURCES, name="langevin"):
    recipe = [SHIM.read_text(), (source_folder / f"{name}.cu").read_text()]
    flags = ["-fno-strict-aliasing", f"-I{source_folder}", f"-D{name.upper()}"]
    return ctypes.CDLL(str(cached_build("cuda-on-host", recipe, lambda: compile_library(SHIM, flags))))


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it runs nothing while capturing and then replays frozen arguments, not Python."""

    def __init__(self):
        super().__init__()
        self.nodes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        assert func._schema.is_mutable, f"{func} allocates or reads back during capture"
        self.nodes.append(partial(func, *args, **kwargs))
        return kwargs.get("out", args[0])

    def replay(self):
        for node in self.nodes:
            node()


class Emulator:
    """Host memory plays the device's. `graphs` holds every graph captured."""

    def __init__(self, monkeypatch, library, source=cuda_runtime.SOURCE):
        self.CUstream = pytest.importorskip("cuda.bindings.driver").CUstream
        self.library, self.graphs, self.capturing = library, [], None
        self.stream = SimpleNamespace(cuda_stream=0)
        real_bindings = cuda_runtime._bindings
        monkeypatch.setattr(cuda_runtime, "_bindings", lambda n: self if n == "driver" else real_bindings(n))
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        cuda = {
            "get_device_capability": lambda device: (8, 0),
            "device": lambda device: nullcontext(),
            "synchronize": lambda device: None,
            "current_stream": lambda device: self.stream,
            "ExternalStream": lambda handle, device: SimpleNamespace(cuda_stream=handle),
            "CUDAGraph": Graph,
            "graph": self.capture,
            "is_current_stream_capturing": lambda: self.capturing is not None,
        }
        monkeypatch.setattr(
            cuda_runtime, "torch", SimpleNamespace(**vars(torch) | {"cuda": SimpleNamespace(**cuda)})
        )
        self.runtime = cuda_runtime.Runtime(torch.device("cpu"), source)

    @contextmanager
    def capture(self, graph, stream, capture_error_mode):
        outer, self.stream, self.capturing = self.stream, stream, graph
        with graph:
            yield
        self.stream, self.capturing = outer, None
        self.graphs.append(graph)

    def cuStreamCreate(self, flags):
        return SUCCESS, self.CUstream(0x7000 + len(self.graphs))

    def cuModuleLoadData(self, image):
        assert image.startswith(b"\x7fELF")
        return SUCCESS, image

    def cuModuleGetFunction(self, image, name):
        assert self.capturing is None, "loading a kernel during capture would break it"
        assert b".text." + name + b"\0" in image
        return SUCCESS, getattr(self.library, name.decode())

    def cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
        assert int(stream) == self.stream.cuda_stream
        assert (gz, by, bz, shared, extra) == (1, 1, 1, 0, 0)
        assert gx > 0
        assert 0 < gy < 2**16
        assert 0 < bx <= 128
        arguments_at, step_at = (ctypes.c_void_p * 2).from_address(parameters)
        arguments = ctypes.string_at(arguments_at, self.library.arguments_size())
        step = ctypes.c_int.from_address(step_at).value
        node = partial(self.library.run_grid, function, gx, gy, bx, arguments, step)
        if self.capturing is None:
            node()
        else:
            self.capturing.nodes.append(node)
        return (SUCCESS,)
