"""The counters of the loops around a noted call. The syntax tree says which loops those are."""

from __future__ import annotations

import ast

from saferepr._base.source_code import LOOPS, Trail, loops_in, trail_to
from saferepr._inspect.diagnosis.flow.bindings import (
    Binding,
    bindings_within,
    innermost_loop,
    names_bound_in,
    reaching,
)
from saferepr._inspect.evidence.recall import Scope
from saferepr._watch.recorder.stack import STEP_NAMES


def counters_by_frame(scopes: list[Scope]) -> list[dict[str, int]]:
    """Each frame's counters as they were at the call, outermost first."""
    found, is_in_librarys_loop, is_called_by_library = [], False, False
    latest: dict[str, int] = {}
    for scope in scopes:
        is_statement = scope.code.co_name == "<module>" or not scope.code.co_name.startswith("<")
        trail = trail_to(scope.location) if is_statement else ()
        names = [name for name in _candidates(trail) if _counts_here(name, trail)]
        # A framework's loop may be an object, whose counter its methods pass on to the user's.
        if trail and is_in_librarys_loop and is_called_by_library:
            # A library's frame need not repeat what one of its callers shows.
            shown = {} if scope.location.is_users else latest
            new = [n for n in STEP_NAMES if shown.get(n) is not scope.variables.get(n)]
            names += [name for name in new if _is_handed_down(name, scope, trail)]
        variables = _globals_noted_for(scope, scopes) | scope.variables
        values = {name: variables.get(name) for name in names}
        found.append({name: value for name, value in values.items() if type(value) is int})
        latest |= found[-1]
        is_called_by_library = not scope.location.is_users
        is_in_librarys_loop = is_called_by_library and (
            is_in_librarys_loop or bool(loops_in(trail))
        )
    return found


def counters_in(scopes: list[Scope]) -> dict[str, int]:
    """The counters of all frames. A name belongs to the outermost loop that has it."""
    found: dict[str, int | None] = {}
    for scope, counters in zip(scopes, counters_by_frame(scopes), strict=True):
        unknown = dict.fromkeys(
            _targets(trail_to(scope.location)) if scope.location.is_users else ()
        )
        for name, value in {**unknown, **counters}.items():
            found.setdefault(name, value)
    return {name: value for name, value in found.items() if value is not None}


def _globals_noted_for(scope: Scope, scopes: list[Scope]) -> dict[str, object]:
    """The globals that a function uses, as far as its script's own frame has noted them."""
    scripts = [s for s in scopes if s.code.co_name == "<module>" and s.globals is scope.globals]
    noted = scripts[-1].variables if scripts and scope.globals is not None else {}
    own = {*scope.code.co_varnames, *scope.code.co_cellvars, *scope.code.co_freevars}
    return {name: value for name, value in noted.items() if name not in own}


def _targets(trail: Trail) -> list[str]:
    targets = [loop.target for loop in loops_in(trail) if hasattr(loop, "target")]
    return [node.id for each in targets for node in ast.walk(each) if isinstance(node, ast.Name)]


def _candidates(trail: Trail) -> list[str]:
    bound = [name for loop in loops_in(trail)[:1] for name in names_bound_in(loop)]
    # From Python 3.12 on, a comprehension's variables hide the frame's own while it runs.
    nodes = ast.walk(trail[-1]) if bound else ()
    targets = [node.target for node in nodes if isinstance(node, ast.comprehension)]
    hidden = {n.id for each in targets for n in ast.walk(each) if isinstance(n, ast.Name)}
    return [n for n in dict.fromkeys([*_targets(trail), *bound]) if n not in {"_", *hidden}]


def _counts_here(name: str, trail: Trail) -> bool:
    """Whether only loops around the trail's end advance the variable."""
    loops = loops_in(trail)
    if times := _targets(trail).count(name):
        bindings = reaching(name, trail).bindings
        return times == 1 and len(bindings) == 1 and bindings[0].statement in loops
    bindings = bindings_within(name, trail[: trail.index(loops[0]) + 1])
    if any(innermost_loop(binding) not in loops for binding in bindings):
        return False
    return name in STEP_NAMES or any(map(_adds_one_in_every_turn, bindings))


def _adds_one_in_every_turn(binding: Binding) -> bool:
    is_unconditional = isinstance(binding.trail[-2], LOOPS)
    return is_unconditional and ast.unparse(binding.statement).endswith(" += 1")


def _is_handed_down(name: str, scope: Scope, trail: Trail) -> bool:
    bindings = reaching(name, trail).bindings
    return not (bindings if scope.location.is_users else any(map(innermost_loop, bindings)))
