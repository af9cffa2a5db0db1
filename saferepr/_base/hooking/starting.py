"""Starts each feature on its own, so that one that cannot start costs no other."""

from __future__ import annotations

from collections.abc import Callable

from saferepr._base.contain import Failures, swallow
from saferepr._base.interrupts import ours
from saferepr._base.private_names import Feature
from saferepr._base.state import session
from saferepr._base.text import say


class _Announced(set[str]):
    """The titles of the features of which the user knows that they are off."""


def start_feature(feature: Feature, *steps: Callable[[], object]) -> bool:
    """Take the steps if the feature's private names exist, and tell whether all went well."""
    try:
        if name := feature.missing():
            reason = f"it needs {name}, which this release lacks"
            session.part(Failures).by_part.setdefault(feature.title, reason)
        else:
            for step in steps:
                step()
            return True
    except ours(Exception) as error:
        swallow(error, feature.title)
        reason = "it failed in saferepr itself; `saferepr doctor` shows the error"
    settings, announced = session.settings, session.part(_Announced)
    is_wanted = settings.asked or (settings.follows_forks and not session.is_forked)
    if is_wanted and feature.title not in announced:
        announced.add(feature.title)
        say(f"saferepr: {feature.title} is off, since {reason}")
    return False
