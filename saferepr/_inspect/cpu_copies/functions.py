"""What each of torch's functions does with a tensor, as far as a dead one is concerned."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from enum import Enum, auto

import torch


class Use(Enum):
    METADATA = auto()  # The function works on a dead tensor as it is.
    SHAPE = auto()  # The function makes a new tensor after the pattern of a dead one.
    VIEW = auto()  # Only its result has to be read.
    COPY = auto()  # What it returns, or changes, must not be shared.
    WRITE = auto()
    VALUES = auto()


_NAMES = {
    Use.METADATA: """
        __get__ __set__ __delete__ __len__ __hash__ __dir__ __repr__ __reduce_ex__ size dim numel
        ndimension nelement element_size stride storage_offset data_ptr const_data_ptr dim_order
        storage untyped_storage _typed_storage get_device has_names result_type _is_view device
        requires_grad_ retain_grad register_hook _has_compatible_shallow_copy_type""",
    Use.VIEW: """
        __getitem__ select narrow view view_as detach t transpose permute movedim swapaxes squeeze
        unsqueeze unflatten expand diagonal as_strided""",
    Use.COPY: "cpu cuda to numpy __array__ __deepcopy__ __dlpack__ batch_norm instance_norm",
    Use.WRITE: """
        __setitem__ __iadd__ __isub__ __imul__ __itruediv__ __idiv__ __ifloordiv__ __imod__ __ipow__
        __iand__ __ior__ __ixor__ __ilshift__ __irshift__ backward""",
}
_USES = {name: use for use, names in _NAMES.items() for name in names.split()}


def use_of(function: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Use:
    """How a call of `function` uses its first argument."""
    name = getattr(function, "__name__", "")
    if name == "__getitem__" and not _is_basic(args[1]):
        return Use.VALUES
    if name in _USES:
        return _USES[name]
    if name in ("reshape", "flatten") and args and isinstance(args[0], torch.Tensor):
        return Use.VIEW if args[0].is_contiguous() else Use.VALUES
    is_question = name.startswith("is_") and name != "is_nonzero"
    if is_question or (name == "type" and len(args) + len(kwargs) == 1):
        return Use.METADATA
    if name.endswith("_like") or name.startswith("new_") or name == "new":
        return Use.SHAPE
    is_in_place = name.endswith("_") and not name.endswith("__")
    return Use.WRITE if is_in_place or kwargs.get("inplace") else Use.VALUES


def _is_basic(index: object) -> bool:
    """Whether indexing with `index` gives a view."""
    if type(index) is tuple:
        return all(type(part) is not tuple and _is_basic(part) for part in index)
    if isinstance(index, torch.Tensor):
        return not index.dim() and index.dtype in (torch.int32, torch.int64)
    is_integer = isinstance(index, numbers.Integral) and not isinstance(index, bool)
    return is_integer or index is None or index is ... or type(index) is slice
