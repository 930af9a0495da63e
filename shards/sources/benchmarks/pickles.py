"""Reads pickles that hold plain data and numeric arrays. Nothing that a pickle names is imported or run."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from conceptry.utils.errors import UserError


class _Dtype:
    """Stands in for a dtype: numpy's own would accept a state that makes it treat bytes as pointers."""

    def __init__(self, code: str, *_flags: object) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biufSUO":
            raise pickle.UnpicklingError(f"it holds an array of type {code}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


def _array(data: Any, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> Any:
    if dtype.dtype.kind == "O":
        return list(data)
    raw = data.encode("latin-1") if isinstance(data, str) else data
    return np.frombuffer(raw, dtype.dtype).reshape(shape, order=order)


class _Array:
    """Stands in for an array until its state arrives."""

    value: Any = None

    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.value = _array(data, dtype, shape, "F" if fortran else "C")


def _from_buffer(data: Any, dtype: _Dtype, shape: tuple[int, ...], order: str) -> _Array:
    array = _Array()
    array.value = _array(data, dtype, shape, order)
    return array


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Fresh objects each time, because a pickle can set attributes on whatever it is given.
        match module.replace("numpy._core", "numpy.core"), name:
            case ("numpy", "ndarray") | ("numpy.core.multiarray", "_reconstruct"):
                return lambda *_: _Array()
            case "numpy", "dtype":
                return lambda *arguments: _Dtype(*arguments)
            case "numpy.core.numeric", "_frombuffer":
                return lambda *arguments: _from_buffer(*arguments)
            case "numpy.core.multiarray", "scalar":
                return lambda dtype, data: _array(data, dtype, (), "C").item()
            case "_codecs", "encode":  # how Python 3 writes bytes in the old protocols
                return lambda text, _encoding: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is read")


def _plain(value: Any, seen: dict[int, Any]) -> Any:
    """The value with arrays in place of their stand-ins, and text in place of bytes."""
    if isinstance(value, bytes):
        return value.decode("latin-1")
    if isinstance(value, _Array):
        return _plain(value.value, seen)
    if not isinstance(value, list | tuple | dict):
        return value
    if id(value) not in seen:  # shared parts are converted once
        if isinstance(value, dict):
            seen[id(value)] = {_plain(key, seen): _plain(item, seen) for key, item in value.items()}
        else:
            seen[id(value)] = [_plain(item, seen) for item in value]
    return seen[id(value)]


def load_pickle(path: Path) -> Any:
    """Dicts, lists, text, numbers and arrays, from Python 2 or 3."""
    try:
        with path.open("rb") as file:
            return _plain(_Unpickler(file, encoding="latin-1").load(), {})
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(f"Cannot read the pickle {path}: {error}. Restore the original file.") from None
