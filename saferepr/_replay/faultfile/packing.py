"""Pickles a start for another process: wrappers come off, and resources become placeholders."""

from __future__ import annotations

import copyreg
import functools
import importlib
import io
import os
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import torch

from saferepr._base import _torch
from saferepr._base.errors import SafereprError
from saferepr._base.interrupts import ours
from saferepr._base.running_code import users_modules
from saferepr._base.storing.stored_names import stored
from saferepr._base.text import size_text
from saferepr._base.views import View
from saferepr._inspect.cpu_copies.copying import TensorPickler, same
from saferepr._inspect.cpu_copies.tensor_table import LATER, SHOWN, TensorTable
from saferepr._inspect.evidence.recall import GONE, build
from saferepr._replay.faultfile.manifest import SavedModes
from saferepr._replay.faultfile.placeholder import Placeholder
from saferepr._replay.faultfile.reach import Reach
from saferepr._replay.faultfile.trimming import Allowance, EnvironmentCopy, Trimmer, is_array
from saferepr._replay.restart.environment import MAIN
from saferepr._watch.recorder.notes import UNKNOWN

LARGEST_PICKLE = 256 << 20

# Copies of these would hold the numbers of another process's descriptors and threads.
_RESOURCES = (
    *("multiprocessing", "threading", "subprocess", "socket", "ssl", "asyncio", "concurrent"),
    *("queue", "tempfile", "tqdm", "zmq", "ipykernel", "IPython", "wandb", "tensorboard"),
)
_REPLACED_FORWARD = ("forward", "_original_forward", "_old_forward", "_hf_hook")


@stored
class MixedPrecision:
    """What Accelerate's own wrapper of `forward` does, which cannot be pickled."""

    def __init__(self, module: torch.nn.Module, dtype: torch.dtype) -> None:
        self.module, self.dtype = module, dtype

    def __call__(self, *args: object, **kwargs: object) -> object:
        with torch.autocast("cpu", self.dtype):
            result = type(self.module).forward(self.module, *args, **kwargs)
        return importlib.import_module("accelerate.utils").convert_to_fp32(result)


@stored
def environment_with(own: dict[str, object] | None) -> object:
    """The replay's own environment, or a copy of it with what the program had added to its copy."""
    return os.environ if own is None else {**os.environ, **own}


def _autocast_in(function: object, depth: int = 0) -> torch.dtype | None:
    if isinstance(function, torch.autocast):
        dtype: torch.dtype = function.fast_dtype
        return dtype
    inner = [getattr(function, name, None) for name in ("__func__", "__wrapped__", "model_forward")]
    inner += [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    found = (_autocast_in(part, depth + 1) for part in inner if part is not None and depth < 5)
    return next(filter(None, found), None)


class _BoundedFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > LARGEST_PICKLE:
            raise SafereprError(
                f"besides tensors it holds over {size_text(LARGEST_PICKLE)} of data"
            )
        return super().write(data)


@dataclass(frozen=True)
class Cargo:
    """What the starts of one fault file share."""

    table: TensorTable
    allowance: Allowance
    reach: Reach
    modes: SavedModes
    pickles: dict[str, bytes] = field(default_factory=dict)


class _Packer(TensorPickler):
    def __init__(self, file: io.BytesIO, cargo: Cargo, with_grads: bool) -> None:
        super().__init__(file, cargo.table, with_grads)
        self.trimmer, self._reach = Trimmer(cargo.allowance), cargo.reach

    def reducer_override(self, value: Any) -> object:
        cls = type(value)
        is_definition = issubclass(cls, (type, types.FunctionType, types.ModuleType))
        self._reach.add(value if is_definition else cls)
        if (trimmed := self.trimmer.trimmed(value)) is not value:
            return same, (trimmed,)
        reduced = super().reducer_override(value)
        if type(reduced) is not tuple or cls is types.CodeType or is_array(cls):
            return reduced
        return self._trim_reduced(value, *reduced)

    def _trim_reduced(
        self,
        value: object,
        rebuild: object,
        args: object,
        state: object = None,
        items: Iterator[object] | None = None,
        pairs: Iterator[object] | None = None,
        set_state: object = None,
    ) -> tuple[object, ...]:
        trimmed = self.trimmer.trimmed
        # A placeholder can be an item or an attribute, but not what an object is built from.
        spoils_args = trimmed(args) is not args and not (
            rebuild is build or isinstance(value, tuple)
        )
        spoils_state = trimmed(state) is not state and type(trimmed(state)) not in (dict, tuple)
        if spoils_args or spoils_state:
            return Placeholder, (f"a {type(value).__name__} that holds too much data",)
        items, pairs = (None if each is None else map(trimmed, each) for each in (items, pairs))
        return rebuild, trimmed(args), trimmed(state), items, pairs, set_state

    def reduce_other(self, value: Any) -> object:
        cls: Any = type(value)
        if value is UNKNOWN or value is GONE:
            return Placeholder, ("an object that was gone by the time the error surfaced",)
        if cls is EnvironmentCopy:
            return environment_with, (value.own,)
        if cls is Placeholder:
            return Placeholder, (vars(value)["_what"],)
        if issubclass(cls, torch.nn.Module):
            return self._reduce_module(value)
        if issubclass(cls, types.ModuleType) and cls is not types.ModuleType:
            return importlib.import_module, (value.__name__,)
        if cls is types.FunctionType and (eager := _torch.uncompiled(value)) is not value:
            return same, (eager,)
        if (jit := sys.modules.get("triton.runtime.jit")) and cls is jit.JITFunction:
            return jit.jit, (value.fn,)
        if _is_resource(cls):
            return self.reduce_unpicklable(value)
        reduced = super().reduce_other(value)
        if isinstance(reduced, str) and getattr(value, "__module__", None) == "__main__":
            # A decorator such as lru_cache sets this.
            wrapped = getattr(value, "__wrapped__", None)
            return (same, (wrapped,)) if wrapped else self.reduce_unpicklable(value)
        return reduced

    def _reduce_module(self, module: torch.nn.Module) -> object:
        if (inner := _torch.without_wrappers(module)) is not module:
            return same, (inner,)
        for buffer in module.buffers(recurse=False):
            if View.of(buffer):
                self.table.entries[self.table.add(buffer, self.rank)].is_buffer = True
        attributes = vars(module)
        if "_original_forward" in attributes or "_old_forward" in attributes:
            state = {name: v for name, v in attributes.items() if name not in _REPLACED_FORWARD}
            if dtype := _autocast_in(attributes.get("forward")):
                state["forward"] = MixedPrecision(module, dtype)
            return self._reduce_attributes(module, state)
        return super().reduce_other(module)

    def _reduce_attributes(self, value: object, state: dict[str, object]) -> object:
        return copyreg.__newobj__, (type(value),), state  # type: ignore[attr-defined]

    def reduce_unpicklable(self, value: object) -> object:
        if issubclass(type(value), torch.nn.Module):  # A parametrized one refuses to be pickled.
            return self._reduce_attributes(value, dict(vars(value)))
        cls = type(value)
        return Placeholder, (f"a {cls.__module__}.{cls.__qualname__}".replace("builtins.", ""),)


@functools.lru_cache(maxsize=1024)
def _is_resource(cls: type) -> bool:
    if issubclass(cls, io.IOBase):
        return not issubclass(cls, (io.BytesIO, io.StringIO))
    homes = [str(base.__module__) for base in cls.__mro__]
    return any(home.partition(".")[0] in _RESOURCES for home in homes) or (
        cls.__name__.endswith("DataLoaderIter") or cls.__name__ == "SummaryWriter"
    )


def is_importable(module: types.ModuleType) -> bool:
    """Whether a fresh process would find the module by its name, as one loaded by path is not."""
    top = module.__name__.partition(".")[0]
    if top in MAIN:
        return False
    finders = [
        f for f in sys.meta_path if hasattr(f, "find_spec") and "pytest" not in type(f).__module__
    ]
    spec = next(filter(None, (finder.find_spec(top, None) for finder in finders)), None)
    found = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(place and (module.__file__ or "").startswith(place) for place in found)


@contextmanager
def unimportable_modules_by_value() -> Iterator[None]:
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in users_modules().items()
        if name not in registered and name == module.__name__ and not is_importable(module)
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def pack(
    cargo: Cargo,
    needed: object,
    shown: object = None,
    later: object = None,
    with_grads: bool = False,
) -> str:
    """Adds a start's objects as one member, and returns its name.

    `shown` is only to look at, and `later` is for the statements after the culprit's.
    """
    packer = _Packer(file := _BoundedFile(), cargo, with_grads)
    packer.dump(packer.trimmer.trimmed(needed))
    packer.rank = SHOWN
    packer.dump(packer.trimmer.trimmed(shown))
    packer.rank, end = LATER, file.tell()
    try:
        packer.dump(packer.trimmer.trimmed(later))
    except ours(Exception):  # The start is worth having even if it cannot go on past the culprit.
        file.truncate(end)
    name = f"starts/{len(cargo.pickles)}.pickle"
    cargo.pickles[name] = packer.trimmer.secrets.hidden_in_bytes(file.getvalue())
    return name
