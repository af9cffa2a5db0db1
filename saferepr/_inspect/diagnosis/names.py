"""The names that the user's code has for things. Finding them runs none of that code."""

from __future__ import annotations

import ast
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from saferepr._base.places import Location, Owner, owner_of, users_location
from saferepr._base.source_code import expression_at, paths_in
from saferepr._base.views import View
from saferepr._base.walking import Member, Walk, closure_of, is_a, members
from saferepr._inspect.evidence.recall import Scope, leaves, plain
from saferepr._watch.recorder.notes import Container

# These are the variables of the frames that are still alive, as they are now.
Present = Mapping[types.CodeType, Mapping[str, object]]

_LEAVES = (str, bytes, int, float, type, types.ModuleType, type(None))


class Frames:
    """The frames of a noted call, outermost first, and what each name meant in them."""

    def __init__(self, scopes: list[Scope], present: Present | None = None) -> None:
        self.scopes, self._present = scopes, present or {}
        user = users_location([scope.location for scope in scopes])
        # This is the depth of the frame whose line the report quotes.
        self.user = max((n for n, s in enumerate(scopes) if s.location is user), default=-1)
        self._scripts = [n for n, scope in enumerate(scopes) if scope.code.co_name == "<module>"]
        self._variables: dict[int, dict[str, object]] = {}

    def users(self) -> list[int]:
        """The depths of the user's own frames, innermost first."""
        return [n for n in reversed(range(len(self.scopes))) if self.scopes[n].location.is_users]

    def variables(self, depth: int) -> dict[str, object]:
        """A frame's variables at the call. A global that was not noted is taken as it is now."""
        if depth not in self._variables:
            scope, script = self.scopes[depth], self._script_of(depth)
            noted = {} if script is None else self.scopes[script].variables
            spaces = (scope.globals or {}, noted)
            named = {n: each[n] for each in spaces for n in scope.code.co_names if n in each}
            self._variables[depth] = {**named, **scope.variables}
        return self._variables[depth]

    def present(self, depth: int) -> dict[str, object]:
        """A frame's variables and globals as they are now, as far as they still exist."""
        scope = self.scopes[depth]
        return {**(scope.globals or {}), **self._present.get(scope.code, {})}

    def home_of(self, name: str, depth: int) -> int | None:
        """The outer frame that owns a free or global variable, if that frame is running."""
        if name in self.scopes[depth].code.co_freevars:
            outer = reversed(range(depth))
            return next((n for n in outer if name in self.scopes[n].code.co_cellvars), None)
        return script if (script := self._script_of(depth)) != depth else None

    def qualifier(self, name: str, depth: int) -> str | None:
        """What must follow a name of the frame at `depth`, for a reader at the quoted line.

        It is empty if the name means the same there, and None if it means something else.
        """
        user, home = self.scopes[self.user], self.scopes[depth]
        code, is_global = user.code, name not in home.variables or home.code.co_name == "<module>"
        if depth == self.user:
            return ""
        if name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            theirs = user.variables
        elif is_global and _share_globals(user, home):
            return ""
        else:
            theirs = user.globals or {}
        if name not in theirs:
            return f" (in {home.location.function})"
        return "" if _is_same(theirs[name], home.variables.get(name)) else None

    def _script_of(self, depth: int) -> int | None:
        """The depth of the top-level code whose variables are the frame's globals."""
        sharing = (n for n in self._scripts if _share_globals(self.scopes[n], self.scopes[depth]))
        return max((n for n in sharing if n <= depth), default=None)


def _share_globals(one: Scope, other: Scope) -> bool:
    """A notebook's cells are files of their own, with one namespace."""
    is_one_namespace = one.globals is other.globals and one.globals is not None
    return is_one_namespace or one.code.co_filename == other.code.co_filename


def _is_same(one: Any, other: Any) -> bool:
    """Whether two notes are of one object."""
    if type(one) is type(other) is Container:
        pairs = zip(one.items, other.items, strict=False)
        is_alike = (one.keys, len(one.items)) == (other.keys, len(other.items))
        return is_alike and all(_is_same(*pair) for pair in pairs)
    return one is other or (type(one) is type(other) is View and one == other)


def is_data(value: object) -> bool:
    """Whether a value or a note is a tensor, or a noted container with one in it."""
    return any(is_a(leaf, torch.Tensor, View) for leaf in leaves(value))


def _held_by(value: Any, most: int) -> list[Member]:
    return [] if is_a(value, torch.Tensor, View, types.FunctionType) else members(value, most)


def _held_or_captured_by(value: Any, most: int) -> list[Member]:
    if type(value) is not types.FunctionType:
        return _held_by(value, most)
    # A function's closure and the globals that it names go by their own names.
    code, found = value.__code__, [(name, item) for _, name, item in closure_of(value)]
    if owner_of(code.co_filename) is Owner.USER:
        found += [(n, value.__globals__[n]) for n in code.co_names if n in value.__globals__]
    return [(_as_variable, name, item) for name, item in found]


def _as_variable(path: str, function: object, name: str) -> str:
    return name


def tensors_in(roots: Iterable[tuple[str, object]]) -> Iterator[tuple[str, torch.Tensor | View]]:
    """Each tensor or View under the named roots, once, also those that a function has captured."""
    return _of_kind(Walk(_held_or_captured_by), roots, (torch.Tensor, View))


def paths_to(roots: Iterable[tuple[str, object]], *kinds: type) -> Iterator[tuple[str, Any]]:
    """Each object of these kinds, by the shortest expression that is valid where the roots are."""
    return _of_kind(Walk(_held_by), roots, kinds)


def tensors_named(named: Mapping[str, object], running: object) -> Iterator[tuple[str, Any]]:
    """Each tensor or View under the names. A tied weight comes first by the `running` module."""
    modules = paths_to(named.items(), torch.nn.Module) if running is not None else ()
    nearest = [(name, module) for name, module in modules if module is running]
    for roots in (nearest, named.items()):
        yield from paths_to(roots, torch.Tensor, View)


def _of_kind(
    walk: Walk, roots: Iterable[tuple[str, object]], kinds: tuple[type, ...]
) -> Iterator[tuple[str, Any]]:
    for reached in walk.under((name, plain(value)) for name, value in roots):
        if is_a(reached.value, *kinds):
            yield reached.path, reached.value


class Followed(NamedTuple):
    """The longest prefix of a path that is plain data."""

    text: str
    value: Any
    is_whole: bool


def follow(path: ast.AST, variables: Mapping[str, object]) -> Followed:
    if isinstance(path, ast.Name):
        return Followed(path.id, variables.get(path.id), path.id in variables)
    assert isinstance(path, (ast.Attribute, ast.Subscript))
    text, value, is_whole = follow(path.value, variables)
    if is_whole and not is_a(value, torch.Tensor, View):
        wanted, is_noted = ast.unparse(path), type(value) is Container
        holder = plain(value)
        for place, (spelling, key, member) in enumerate(members(holder, 20_000)):
            if spelling(text, holder, key) == wanted:
                return Followed(wanted, value.items[place] if is_noted else member, True)
    return Followed(text, value, False)


def named_in(node: ast.AST | None, variables: Mapping[str, object]) -> dict[str, object]:
    """The values that an expression names."""
    followed = (follow(path, variables) for path in paths_in(node))
    return {text: value for text, value, _ in followed if not is_a(value, *_LEAVES)}


def named_at(location: Location, variables: Mapping[str, object]) -> dict[str, object]:
    return named_in(expression_at(location), variables)
