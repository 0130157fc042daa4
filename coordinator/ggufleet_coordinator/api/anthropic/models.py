"""Writes our models as Anthropic's."""

from collections.abc import Sequence
from datetime import UTC, datetime

from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.api.http.exchange import Json


def model_entry(model: api.Model, created: int) -> Json:
    return {
        "type": "model",
        "id": model.name,
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": model.context_length,
    }


def model_list(models: Sequence[api.Model], created: int) -> Json:
    return {
        "data": [model_entry(model, created) for model in models],
        "has_more": False,
        "first_id": models[0].name if models else None,
        "last_id": models[-1].name if models else None,
    }
