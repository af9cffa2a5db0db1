"""Loaded by debugpy and by PyCharm's pydevd as they start. An error here would stop them."""

import os
import sys

_RELEASE = (0, 3)
_BUNDLE = os.path.abspath(os.path.join(__file__, *[os.pardir] * 5))
del __file__  # Otherwise debugpy takes this module for a foreign copy of pydevd, and warns.

try:
    from _pydevd_bundle.pydevd_extension_api import DebuggerEventHandler

    class SafereprPlugin(DebuggerEventHandler):
        def on_debugger_modules_loaded(self, **kwargs: object) -> None:
            try:
                _load(sys._getframe(1).f_globals["PyDB"])
            except Exception as error:
                print(f"saferepr: the debugger plugin is off: {error!r}", file=sys.stderr)

except Exception:  # This debugger lacks the interface.
    pass


def _load(debugger_class: type) -> None:
    if sys.version_info < (3, 10) or os.environ.get("SAFEREPR", "").lower() == "off":
        return
    import importlib.util

    if importlib.util.find_spec("saferepr") is None:
        # This is an editor's copy. It goes last, so that whatever the interpreter has wins.
        sys.path.append(_BUNDLE)
    import saferepr

    # The package still does what it would without this plugin, such as showing tensors.
    _say_what_to_upgrade(saferepr.__version__)
    from saferepr._hosts import debugger

    debugger.on_loaded(debugger_class)


def _say_what_to_upgrade(installed: str) -> None:
    release = tuple(map(int, installed.split(".")[:2]))
    if release != _RELEASE:
        older = "saferepr in this interpreter" if release < _RELEASE else "the editor's plugin"
        print(
            f"saferepr: the editor's plugin is for saferepr {_RELEASE[0]}.{_RELEASE[1]}, "
            f"but this interpreter has {installed}. Upgrade {older}.",
            file=sys.stderr,
        )
