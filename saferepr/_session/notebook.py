"""IPython and Jupyter: the report goes under the cell's traceback."""

from __future__ import annotations

import sys
from typing import Any

from saferepr._contain import contained
from saferepr._device import devices
from saferepr._diagnose.diagnosis import Row, facts_of, report_of
from saferepr._places import Cells
from saferepr._session import reporter
from saferepr._state import Attendants, session
from saferepr._text import say

_EVENT = "post_run_cell"
_AFTER_A_FAULT: list[Row] = [
    Row("note", "the CUDA context is dead, and only a restart of the kernel brings it back"),
    Row(
        "help",
        'first keep your work: torch.save(saferepr.recover(model.state_dict()), "rescued.pt")',
    ),
    Row("help", "next time, `%load_ext saferepr` stops a bad cell before it kills the context"),
]


def _shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def switch(on: bool) -> None:
    if (shell := _shell()) is None or on == (_after_cell in shell.events.callbacks[_EVENT]):
        return
    (shell.events.register if on else shell.events.unregister)(_EVENT, _after_cell)
    (session.part(Attendants).add if on else session.part(Attendants).discard)(shell)
    session.part(Cells).learn_from(_cell_name)


def _cell_name(file: str) -> str | None:
    named = getattr(_shell().compile, "format_code_name", lambda file: None)(file)
    return f"cell {named[1]}" if named else None


def _after_cell(result: Any) -> None:
    with contained("the report"):
        error = result.error_in_exec if result else None
        # A cell that went well pays nothing, unless showing a tensor has met the fault.
        if error is None and not devices.any_known_dead():
            return
        if diagnosis := reporter.take(error, wait=0.2):
            if devices.dead():
                say(report_of(diagnosis, *_AFTER_A_FAULT, *reporter.save(diagnosis, error)))
            elif facts_of(diagnosis).kind == "bad-operand":
                say(report_of(diagnosis, Row("replay", "import saferepr; saferepr.replay()")))
            else:
                say(report_of(diagnosis))
