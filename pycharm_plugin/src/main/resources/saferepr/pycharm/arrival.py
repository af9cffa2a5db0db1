"""Runs in the paused program, to make saferepr importable. Any Python 3 must parse it."""

import os
import sys
from importlib.util import find_spec

OLDEST = (3, 10)
RELEASE = (0, 3)


def arrive(bundle):
    return ":".join([str(os.getpid()), _state(bundle)])


def _state(bundle):
    if sys.version_info < OLDEST:
        return "old"
    if "saferepr._hosts.cli.replay_process" in sys.modules:
        return "replay"
    if os.environ.get("SAFEREPR", "").strip().lower() == "off":
        return "off"
    if "saferepr._hosts.editor" in sys.modules:
        return _misfit() or "known"
    # Any folder called saferepr is found, as a namespace package without an origin.
    if not getattr(find_spec("saferepr"), "origin", None):
        if not os.path.isdir(bundle):
            return "remote"
        sys.path.append(bundle)
    return _misfit() or "new"


def _misfit():
    """A word for an installed package of another release than the plugin's, or else None."""
    import saferepr

    release = tuple(map(int, saferepr.__version__.split(".")[:2]))
    if release == RELEASE:
        return None
    return "behind" if release < RELEASE else "ahead"
