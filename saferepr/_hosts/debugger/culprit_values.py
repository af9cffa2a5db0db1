"""What an editor shows for a name that is hovered over on the culprit's line."""

from __future__ import annotations

from saferepr._base.views import plain_torch
from saferepr._inspect.diagnosis.diagnosis import Diagnosis, facts_of
from saferepr._inspect.diagnosis.finding import variables
from saferepr._inspect.diagnosis.names import named_at
from saferepr._inspect.display.describe import describe_noted


def values_on_the_line(diagnosis: Diagnosis) -> dict[str, str]:
    """The variables of the culprit's frame as they were then, and the paths that its line names."""
    user = facts_of(diagnosis).user
    frames = [frame for frame in variables.at_culprit(diagnosis) if frame.location == user]
    if not frames:
        return {}
    frame = frames[-1]
    with plain_torch():
        values = named_at(frame.location, frame.values) | frame.values
        return {name: describe_noted(value) for name, value in values.items()}
