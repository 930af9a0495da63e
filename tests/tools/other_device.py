"""`other_device.py SHARDS FOLDER CASES`: trains, audits and predicts on a device that only pretends.

Its tensors keep their values on the CPU, but obey a GPU's rules: they mix with no CPU tensor but a scalar,
and whatever would make the host wait for them is noted. A process can register one such device, once.
"""

import json
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("other")
OTHER, aten = torch.device("other", 0), torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)  # these take CPU indices
READING = (
    aten._local_scalar_dense,
    aten.equal,
    aten.nonzero,
    aten.masked_select,
    aten._unique2,
    aten.bincount,
)
waits = []


def note_wait(what):
    ours = [frame for frame in traceback.extract_stack() if "site-packages" not in frame.filename]
    place = next((frame for frame in reversed(ours) if frame.filename != __file__), ours[0])
    waits.append(f"{what} at {Path(place.filename).name}:{place.lineno}")


class OnOther(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=OTHER, **layout)
        tensor.held = values
        return tensor

    def tolist(self):
        note_wait("tolist")
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})


def dispatch(op, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    there = any(isinstance(tensor, OnOther) for tensor in tensors)
    ends_there = kwargs["device"].type == "other" if kwargs.get("device") else there
    if not (there or ends_there):
        return op(*args, **kwargs)
    if op.overloadpacket in (aten._to_copy, aten.copy_):
        copying = op.overloadpacket is aten.copy_
        source, ends_there = (args[1], isinstance(args[0], OnOther)) if copying else (args[0], ends_there)
        non_blocking = kwargs.get("non_blocking") or (copying and args[2:] == (True,))
        if isinstance(source, OnOther) != ends_there and not (non_blocking and ends_there):
            note_wait("a copy to the device" if ends_there else "a copy to the host")
    elif op.overloadpacket in INDEXING:
        if not isinstance(args[0], OnOther):
            raise RuntimeError(f"{op} indexes a CPU tensor by one on the device")
        if any(at is not None and (at.dtype == torch.bool or not isinstance(at, OnOther)) for at in args[1]):
            note_wait("an index")
    elif there and any(tensor.ndim and not isinstance(tensor, OnOther) for tensor in tensors):
        raise RuntimeError(f"{op} mixes devices")
    if op.overloadpacket in READING:
        note_wait(op.overloadpacket.__name__)
    plain_args, plain_kwargs = tree_map(lambda x: x.held if isinstance(x, OnOther) else x, (args, kwargs))
    result = op(*plain_args, **plain_kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))
    if not ends_there or result is None:
        return result
    result = tree_map(lambda x: OnOther(x) if isinstance(x, torch.Tensor) else x, result)
    return return_and_correct_aliasing(op, args, kwargs, result)


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return dispatch(op, args, kwargs or {})


class Literals(TorchFunctionMode):
    """These copy Python's numbers to the device below the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor and isinstance(args[0], OnOther):
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(OTHER)
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == OTHER:
            return function(*args, **kwargs | {"device": "cpu"}).to(OTHER)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[0], OnOther):
            places = args[1] if isinstance(args[1], tuple) else (args[1],)
            places = tuple(torch.tensor(at).to(OTHER) if isinstance(at, list) else at for at in places)
            return function(args[0], places, *args[2:])
        return function(*args, **kwargs)


@contextmanager
def pretending():
    with (
        patch("conceptry.trainer.distributed.ranks.choose_device", lambda *_: OTHER),
        patch("conceptry.trainer.inference.predictor.choose_device", lambda *_: OTHER),
        patch("conceptry.trainer.training.engine.Accelerator") as accelerator,  # it knows no such device
        Literals(),
        Factories(),
    ):
        accelerator().prepare_model, accelerator().num_processes = (lambda module, **_: module), 1
        yield


class WaitsByStep:
    """The loop asks before each step whether to stop."""

    def __init__(self):
        self.marks = []

    def is_set(self):
        self.marks.append(len(waits))
        return False


def examine(shards, folder, preset, overrides):
    import conceptry
    from conceptry.shards.reader import ShardSet
    from conceptry.trainer.config.loading import load_config
    from conceptry.trainer.evaluation.evaluate import evaluate
    from conceptry.trainer.training.run import train

    steps, image = WaitsByStep(), f"{folder}.png"
    ShardSet(shards).split("test").image(0).save(image)
    settings = {"data.path": shards, "run.dir": folder, "train.max_steps": 4, "train.batch_size": 8}
    with pretending():
        train(load_config(preset, settings | overrides), stop=steps)
        audit, model = evaluate(folder), conceptry.load(folder)
        there = model.predict(image, {"closed_loop": 1})
        assert 0 <= there.side_channel_share <= 1  # computed only now, on that device
    here = conceptry.load(folder, "cpu").predict(image, {"closed_loop": 1})
    return {
        "waits": waits[steps.marks[1] : steps.marks[3]],
        "device": audit.cost.hardware and str(model._network.device),
        "probabilities": [list(prediction.probabilities.values()) for prediction in (there, here)],
    }


if __name__ == "__main__":
    shards, folder, cases = sys.argv[1:]
    found = {}
    # Every operation is slow here, and a loop's later rounds use the same ones as its first.
    for rounds, count in {
        "models.scbm.SCBM.SEARCH_STEPS": 2,
        "evaluation.fitting.STEPS": 2,
        "evaluation.fitting.STEPS_BETWEEN_CHECKS": 1,
        "evaluation.audit.LEAST_REPEATS": 1,
        "evaluation.audit.MOST_REPEATS": 1,
        "parts.dense_head.MOST_ITERATIONS": 3,
    }.items():
        patch(f"conceptry.trainer.{rounds}", count).start()
    for name, case in json.loads(cases).items():
        try:
            found[name] = examine(shards, f"{folder}/{name}", *case)
        except RuntimeError:
            found[name] = {"error": traceback.format_exc()}
    Path(folder, "found.json").write_text(json.dumps(found))
