"""Runs Triton kernels in Triton's interpreter, and stops at the first access outside a tensor."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch

from saferepr._base.hooking.imports import after_import
from saferepr._base.hooking.patches import Patches
from saferepr._base.state import session
from saferepr._base.views import View

_SECONDS = 60.0
_KEEP_A_POINTER = ("addptr", "splat", "broadcast", "expand_dims", "reshape", "trans", "bitcast")
_ARGUMENT = "saferepr_argument"

_patches = Patches()


class _MemoryMethod(NamedTuple):
    """A method of the interpreter's builder, and the places of its arguments."""

    verb: str
    pointers: int
    mask: int | None


_ACCESSES = {
    "masked_load": _MemoryMethod("load", 0, 1),
    "masked_store": _MemoryMethod("store", 0, 2),
    "atomic_rmw": _MemoryMethod("atomic", 1, 3),
    "atomic_cas": _MemoryMethod("atomic", 0, None),
}


class KernelError(IndexError):
    """A kernel has left its tensors, or failed an assertion of its own."""

    read: list[torch.Tensor]  # The kernel had loaded from these by then.


class TooSlowError(NotImplementedError):
    pass


class _Stop(BaseException):
    """Carries an error past the interpreter, which would bury any Exception under its own."""


class _CheckedLaunch:
    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.read: dict[str, torch.Tensor] = {}
        self.unnamed: list[str] = []  # The interpreter has yet to make pointers of these.
        self.deadline = 0.0


def interpret_kernels() -> None:
    """Call it before Triton is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    after_import("triton.runtime.interpreter", _add_checks)


def _add_checks(interpreter: ModuleType) -> None:
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
    _patches.wrap(interpreter.GridExecutor, "__call__", _knowing_its_tensors)
    _patches.wrap(interpreter, "_implicit_cvt", _naming_pointers)
    _patches.set(builder, "create_assert", _check_assertion)
    for name in (*_KEEP_A_POINTER, "select"):
        _patches.wrap(builder, f"create_{name}", _passing_the_name_on)
    for name, access in _ACCESSES.items():
        _patches.wrap(builder, f"create_{name}", functools.partial(_checked, builder, access))


def _knowing_its_tensors(run: Callable[..., object]) -> Callable[..., object]:
    def run_checked(executor: Any, *args: object, **kwargs: object) -> object:
        signature, launch = inspect.signature(executor.fn), session.part(_CheckedLaunch)
        given = dict(zip(signature.parameters, args, strict=False)) | kwargs
        launch.tensors = {n: each for n, each in given.items() if isinstance(each, torch.Tensor)}
        launch.read, launch.unnamed = {}, list(launch.tensors)
        launch.deadline = time.monotonic() + _SECONDS
        try:
            return run(executor, *args, **kwargs)
        except _Stop as stop:
            error = stop.args[0].with_traceback(stop.__traceback__)
        error.read = list(launch.read.values())
        raise error

    return run_checked


def _naming_pointers(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A pointer remembers its argument. The nearest address would blame a neighbour."""

    def convert_and_name(argument: Any) -> Any:
        value, launch = convert(argument), session.part(_CheckedLaunch)
        if isinstance(argument, torch.Tensor):
            place = argument.data_ptr(), argument.shape
            for name in launch.unnamed:
                if (launch.tensors[name].data_ptr(), launch.tensors[name].shape) == place:
                    setattr(value.handle, _ARGUMENT, name)
                    launch.unnamed.remove(name)
                    break
        return value

    return convert_and_name


def _passing_the_name_on(create: Callable[..., object]) -> Callable[..., object]:
    def create_named(*args: object) -> object:
        result = create(*args)
        if len(names := {getattr(each, _ARGUMENT, None) for each in args} - {None}) == 1:
            setattr(result, _ARGUMENT, names.pop())
        return result

    return create_named


def _check_assertion(condition: object, message: str) -> None:
    if not condition:
        raise _Stop(KernelError(f"the assertion fails: {message}"))


def _checked(
    builder: Any, access: _MemoryMethod, create: Callable[..., object]
) -> Callable[..., object]:
    def check_and_create(*args: Any) -> object:
        launch, pointers = session.part(_CheckedLaunch), args[access.pointers]
        if time.monotonic() > launch.deadline:
            done = f"program {builder.grid_idx} of {builder.grid_dim}"
            raise _Stop(TooSlowError(f"no bad access in {_SECONDS:.0f} seconds, up to {done}"))
        name = getattr(pointers, _ARGUMENT, None)
        # A pointer that was itself loaded has no name, and may point into any of them.
        tensors = {name: launch.tensors[name]} if name else launch.tensors
        addresses = pointers.data.astype("int64")
        is_bad = addresses == addresses
        if access.mask is not None:
            is_bad &= args[access.mask].data.astype(bool)
        for tensor in tensors.values():
            start = tensor.data_ptr()
            is_bad &= (addresses < start) | (addresses >= start + _span_of(tensor))
        if is_bad.any():
            where = _where(int(addresses[is_bad][0]), name, launch.tensors)
            raise _Stop(KernelError(f"{access.verb} {where}; program {builder.grid_idx}"))
        if access.verb != "store":
            launch.read |= tensors
        return create(*args)

    return check_and_create


def _span_of(tensor: torch.Tensor) -> int:
    return view.span if (view := View.of(tensor)) else 0


def _where(address: int, name: str | None, tensors: dict[str, torch.Tensor]) -> str:
    if name is None:
        return "outside every tensor that the kernel was given"
    tensor = tensors[name]
    offset, elements = (
        (address - tensor.data_ptr()) // tensor.itemsize,
        _span_of(tensor) // tensor.itemsize,
    )
    verb = "has" if elements == tensor.numel() else "spans"
    return f"at {name}[{offset}], which {verb} {elements} elements"
