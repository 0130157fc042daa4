"""Writes our models as OpenAI's."""

from collections.abc import Sequence

from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.api.http.exchange import Json
from ggufleet_coordinator.workers.catalog import TASK_NAMES


def model_entry(model: api.Model, created: int) -> Json:
    return {
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "ggufleet",
        "context_length": model.context_length,
        "task": TASK_NAMES[model.task],
    } | ({"dimensions": model.dimensions} if model.dimensions else {})


def model_list(models: Sequence[api.Model], created: int) -> Json:
    return {"object": "list", "data": [model_entry(model, created) for model in models]}
