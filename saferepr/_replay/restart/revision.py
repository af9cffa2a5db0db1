"""A source file as it was at the fault and as it is now, and what corresponds to what."""

from __future__ import annotations

import ast
import difflib
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType

from saferepr._base.interrupts import ignoring
from saferepr._base.places import Location
from saferepr._base.source_code import covers, parse


@dataclass(frozen=True)
class Edit:
    """These old lines have become these new ones. Either range may be empty."""

    old: range
    new: range


@dataclass(frozen=True)
class EditedStatement:
    location: Location  # This is where it starts.
    last_line: int

    def holds(self, at: Location) -> bool:
        return at.file == self.location.file and self.location.line <= at.line <= self.last_line

    def comes_after(self, at: Location) -> bool:
        """Whether the statement lies further down in the function that is running at `at`."""
        own = self.location
        return (own.file, own.function) == (at.file, at.function) and own.line > at.line


@dataclass(frozen=True)
class Revision:
    file: str
    old: str
    new: str

    def _blocks(self, ignoring_indentation: bool) -> Iterator[tuple[bool, Edit]]:
        old, new = (
            [line.strip() if ignoring_indentation else line.rstrip() for line in text.split("\n")]
            for text in (self.old, self.new)
        )
        for tag, *ends in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
            first, last, start, stop = (end + 1 for end in ends)
            yield tag == "equal", Edit(range(first, last), range(start, stop))

    @functools.cached_property
    def changes(self) -> list[Edit]:
        return [change for is_equal, change in self._blocks(False) if not is_equal]

    @functools.cached_property
    def _lines(self) -> dict[int, int]:
        lines: dict[int, int] = {}
        for _, block in self._blocks(ignoring_indentation=True):
            # A rewritten line goes to the one that is most like it.
            for place, line in enumerate(block.old):
                is_parallel = len(block.old) == len(block.new)
                lines[line] = block.new[place] if is_parallel else self._most_like(line, block.new)
        return lines

    def _most_like(self, line: int, candidates: range) -> int:
        text, new = self.old.split("\n")[line - 1], self.new.split("\n")

        def likeness(candidate: int) -> float:
            return difflib.SequenceMatcher(None, text, new[candidate - 1]).ratio()

        return max(candidates, key=likeness, default=candidates.start)

    def line_of(self, old_line: int) -> int:
        return self._lines.get(old_line, old_line)

    def edited_statements(self) -> list[EditedStatement]:
        """The statements that are new or changed. The next stands for one that was only deleted."""
        old, new = _statements(self.old), _statements(self.new)
        found: list[ast.stmt] = []
        for change in self.changes:
            touched = [s for s in new if not set(_own_lines(s)).isdisjoint(change.new)]
            if not touched and any(s.lineno in change.old for s in old):
                touched = [s for s in new if s.lineno >= change.new.start][:1]
            found += touched
        # A new import or function matters only through the statements that use it.
        known = {s.name for s in old if isinstance(s, ast.FunctionDef)}
        added = [s for s in self.definitions() if getattr(s, "name", None) not in known]
        functions = [s for s in new if isinstance(s, ast.FunctionDef)]
        return [
            EditedStatement(self._start_of(s, functions), s.end_lineno or s.lineno)
            for s in dict.fromkeys(found)
            if not any(covers(each, s.lineno) for each in added)
        ]

    def _start_of(self, statement: ast.stmt, functions: list[ast.FunctionDef]) -> Location:
        around = [f.name for f in functions if f is not statement and covers(f, statement.lineno)]
        function = around[-1] if around else "<module>"
        return Location(self.file, statement.lineno, function, (statement.col_offset, None))

    def edited_headers(self) -> list[ast.FunctionDef]:
        """The functions that are new, or whose parameters have been edited."""
        lines = {line for change in self.changes for line in change.new}
        functions = (s for s in _statements(self.new) if isinstance(s, ast.FunctionDef))
        return [function for function in functions if not lines.isdisjoint(_own_lines(function))]

    def changed_constants(self) -> dict[str, object]:
        old, new = _constants(self.old), _constants(self.new)
        return {name: value for name, value in new.items() if old.get(name, ...) != value}

    def definitions(self) -> list[ast.stmt]:
        tree, kinds = parse(self.new), (ast.Import, ast.ImportFrom, ast.FunctionDef)
        return (
            [statement for statement in tree.body if isinstance(statement, kinds)] if tree else []
        )

    def code_for(self, old: CodeType) -> CodeType:
        """The edited code of a function, unless it no longer fits the function's closure."""
        path = self._old_paths.get((old.co_name, old.co_firstlineno))
        new = self._new_code.get(path or ())
        return new if new and new.co_freevars == old.co_freevars else old

    @functools.cached_property
    def _old_paths(self) -> dict[tuple[str, int], tuple[object, ...]]:
        found = _code_by_path(compile(self.old, self.file, "exec", dont_inherit=True))
        return {(code.co_name, code.co_firstlineno): path for path, code in found}

    @functools.cached_property
    def _new_code(self) -> dict[tuple[object, ...], CodeType]:
        return dict(_code_by_path(compile(self.new, self.file, "exec", dont_inherit=True)))


def _statements(source: str) -> list[ast.stmt]:
    tree = parse(source)
    found = [node for node in ast.walk(tree) if isinstance(node, ast.stmt)] if tree else []
    return sorted(found, key=lambda statement: statement.lineno)


def _own_lines(statement: ast.stmt) -> range:
    """A statement's lines, which for a compound statement are only those of its header."""
    body = getattr(statement, "body", None)
    stop = body[0].lineno if body else (statement.end_lineno or 0) + 1
    return range(statement.lineno, max(stop, statement.lineno + 1))


def _constants(source: str) -> dict[str, object]:
    tree, found = parse(source), dict[str, object]()
    for statement in tree.body if tree else ():
        if isinstance(statement, (ast.Assign, ast.AnnAssign)) and statement.value:
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            with ignoring(ValueError, TypeError):  # Its value is computed.
                value = ast.literal_eval(statement.value)
                pairs: Iterable[tuple[ast.expr, object]] = [(target, value)]
                if isinstance(target, ast.Tuple):
                    pairs = zip(target.elts, value, strict=True)
                found |= {name.id: item for name, item in pairs if isinstance(name, ast.Name)}
    return found


def _code_by_path(
    code: CodeType, path: tuple[object, ...] = ()
) -> Iterator[tuple[tuple[object, ...], CodeType]]:
    """Each inner code with its path: the name of each scope, and which of that name it is."""
    names: list[str] = []
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            names.append(inner.co_name)
            yield (own := (*path, inner.co_name, names.count(inner.co_name))), inner
            yield from _code_by_path(inner, own)
