"""What a replay gets in place of an object that could not be saved."""

from __future__ import annotations

from typing import NoReturn

from saferepr._base.state import session
from saferepr._base.storing.stored_names import stored


class UsedPlaceholders(list[str]):
    """What those that the current attempt has used stand for."""


class PlaceholderError(RuntimeError):
    pass


@stored
class Placeholder:
    """Absorbs calls, as a logger or a file would. Asking it for a value is an error."""

    _what: str

    def __init__(self, what: str) -> None:
        self.__dict__["_what"] = what

    def _use(self, *args: object, **kwargs: object) -> Placeholder:
        if self._what not in (used := session.part(UsedPlaceholders)):
            used.append(self._what)
        return self

    def _refuse(self, *args: object) -> NoReturn:
        self._use()
        raise PlaceholderError(f"the replay needs a value from {self._what}, which was not saved")

    def __getattr__(self, name: str) -> Placeholder:
        if name.startswith("__") or name in ("_what", "shape", "dtype"):  # Debuggers ask for these.
            raise AttributeError(name)
        return self._use()

    def __bool__(self) -> bool:
        self._use()
        return True

    def __exit__(self, *exception: object) -> None:
        self._use()

    def __repr__(self) -> str:
        return f"<placeholder for {self._what}>"

    __call__ = __enter__ = __setitem__ = _use
    __iter__ = __next__ = __getitem__ = __int__ = __float__ = __index__ = _refuse
