"""Plans the workers of one or several models that share a machine."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ggufleet.errors import GgufleetError
from ggufleet_cli.flags import find_model
from ggufleet_worker.settings import WorkerSettings

_NAMED = re.compile(r"([^=:]+)=(.+)", re.DOTALL)

_DEVICE_FIELDS = "device", "threads", "step_stall_seconds", "max_batch_tokens"
"""Beside a model that generates, an embedder or a reranker takes only these from the flags."""

_OVERHEAD_BYTES = 2**31
"""About what a small model needs beside its weights: a context, workspace and some KV cache."""


def plan_models(
    arguments: Sequence[str], flags: dict[str, Any]
) -> tuple[list[WorkerSettings], dict[Path, float]]:
    """Returns the settings for each [NAME=]MODEL, and LocalFleet's `claims`.

    `flags` are fields of WorkerSettings, whose `name` and `draft_model` are for the first model.
    """
    models: list[WorkerSettings] = []
    for argument in arguments:
        name, model = None if models else flags["name"], argument
        if (named := _NAMED.fullmatch(argument)) and not os.path.exists(os.path.expanduser(model)):
            name, model = named.groups()
        flags = flags | {"name": name}
        models.append(WorkerSettings(find_model(model), port=0, **flags))
        if flags.get("speculate") in ("draft", "mtp"):
            flags = flags | {"speculate": "auto"}
        flags = flags | {"draft_model": None}
    if len(models) == 1:  # Its header is then not read twice before it starts.
        return models, {}

    from ggufleet.modelfile import read_model
    from ggufleet.modelfile.pooling import pooling_type

    files = [read_model(each.model) for each in models]
    names = [each.name or file.name for each, file in zip(models, files, strict=True)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise GgufleetError(f"two models are called {twice[0]}; name them as in NAME=MODEL")
    claims: dict[Path, float] = {}
    for each, file in zip(models, files, strict=True):
        weights = sum(tensor.data.nbytes for tensor in file.tensors.values())
        claims[each.model] = 0 if pooling_type(file) else weights + _OVERHEAD_BYTES
    generates, shared = any(claims.values()), {field: flags[field] for field in _DEVICE_FIELDS}
    return [
        replace(each, name=name)
        if claims[each.model] or not generates
        else WorkerSettings(each.model, port=0, name=name, **shared)
        for each, name in zip(models, names, strict=True)
    ], claims
