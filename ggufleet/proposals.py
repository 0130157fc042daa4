"""Joins a worker's events, since one of many steps costs both sides little more than one of few."""

import math
from collections.abc import Iterable
from itertools import groupby

from ggufleet.v1.worker_pb2 import AttachResponse

_OPTIONAL_COLUMNS = {"totals": math.inf, "mask_digests": 0}
"""The fields that a step may leave empty, and what that means for each of its rows."""


def join_proposals(events: Iterable[AttachResponse]) -> list[AttachResponse]:
    """Returns the events in order, with consecutive Proposals as one. It alters those it joins."""
    joined: list[AttachResponse] = []
    for proposes, run in groupby(events, lambda event: event.HasField("proposals")):
        alike = list(run)
        joined += [_join(*alike)] if proposes else alike
    return joined


def _join(first: AttachResponse, *later: AttachResponse) -> AttachResponse:
    """Append the rows of the later events to the first's."""
    if not later:
        return first
    whole, *rest = steps = [event.proposals for event in (first, *later)]
    records = b"".join([step.records for step in steps])
    for name, absent in _OPTIONAL_COLUMNS.items():
        if any(getattr(step, name) for step in steps):
            for step in steps:
                if not (column := getattr(step, name)):
                    column.extend([absent] * len(step.ids))
    for step in rest:
        if step.alternatives:
            for row, alternatives in step.alternatives.items():
                whole.alternatives[len(whole.ids) + row] = alternatives
            step.ClearField("alternatives")
        whole.MergeFrom(step)
    whole.records = records
    return first
