"""Which records of the data set may hold the bad value. Batches are told by content alone."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from saferepr._base.source_code import loop_variables
from saferepr._base.state import session
from saferepr._inspect.diagnosis.finding.guilty_variable import GuiltyVariable
from saferepr._inspect.diagnosis.finding.suspects import Suspect, root_of
from saferepr._inspect.evidence.bad_elements import positions_in_operand
from saferepr._inspect.evidence.recall import Scope
from saferepr._watch.batches.batches import Batch, Batches
from saferepr._watch.batches.fingerprints import fingerprint_of
from saferepr._watch.batches.narrowing import places_in
from saferepr._watch.operators.requirements import Breach


@dataclass(frozen=True)
class Records:
    dataset: object
    indices: list[int | str]
    is_whole_batch: bool  # Otherwise each of them holds a bad value, or has a twin that does.


def find_records(
    breach: Breach,
    variable: GuiltyVariable | None,
    frames: Iterable[tuple[Scope | None, list[Suspect]]],
) -> Records | None:
    if found := _holding(breach.values, positions_in_operand(breach)):
        return found
    if variable and _may_be_of_a_batch(variable.suspect):
        values = variable.suspect.values()
        if values is not None and (found := _holding(values, variable.positions)):
            return found
    for scope, suspects in frames:
        if found := _batch_of([each for each in suspects if _is_in_use(each, scope)]):
            return found
    return None


def _holding(values: torch.Tensor, positions: torch.Tensor) -> Records | None:
    """For a tensor that is itself part of a batch."""
    if values.is_complex() or not len(positions):
        return None
    if not (batches := session.part(Batches).holding(wanted := fingerprint_of(values))):
        return None
    is_bad = torch.zeros(values.shape, dtype=torch.bool)
    is_bad[tuple(positions.T)] = True
    indices: list[int | str] = []
    is_whole_batch = False
    for batch in batches:
        shape = batch.tensors[wanted]
        places = places_in(batch, values.reshape(shape), is_bad.view(shape))
        indices += batch.indices if places is None else [batch.indices[n] for n in places]
        is_whole_batch |= places is None
    return _records(batches, indices, is_whole_batch)


def _is_in_use(suspect: Suspect, scope: Scope | None) -> bool:
    """Another variable may still hold the last batch of a loop that has long ended."""
    if suspect.is_on_the_line or scope is None:
        return True
    parameters = inspect.getargs(scope.code).args
    return root_of(suspect.name) in (*parameters, *loop_variables(scope.location))


def _may_be_of_a_batch(suspect: Suspect) -> bool:
    is_real = not suspect.view.dtype.is_complex
    return is_real and session.part(Batches).have_a_tensor_of(suspect.view.elements)


def _batch_of(suspects: list[Suspect]) -> Records | None:
    """The one batch that these tensors came from."""
    found: list[set[Batch]] = []
    for suspect in suspects:
        # The CPU's tensors may have changed since, and a lone integer could be anything.
        is_telling = suspect.view.elements > 1 or suspect.view.dtype.is_floating_point
        if is_telling and suspect.view.device.type != "cpu" and _may_be_of_a_batch(suspect):
            values = suspect.values()
            if values is not None and (
                holding := session.part(Batches).holding(fingerprint_of(values))
            ):
                found.append(set(holding))
    batches = list(set.intersection(*found)) if found else []
    if len({tuple(batch.indices) for batch in batches}) != 1:
        return None
    return _records(batches, list(batches[0].indices), is_whole_batch=True)


def _records(
    batches: list[Batch], indices: list[int | str], is_whole_batch: bool
) -> Records | None:
    datasets = [batch.dataset and batch.dataset() for batch in batches]
    if any(dataset is not datasets[0] for dataset in datasets):
        return None
    return Records(
        datasets[0], sorted(set(indices), key=lambda i: (str(type(i)), i)), is_whole_batch
    )
