"""The families of models. Each is a function from a file's metadata to a ModelSpec."""

from collections.abc import Callable

from ggufleet_worker.model.families import (
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    llama,
    phi3,
    qwen2,
    qwen3,
    qwen35,
)
from ggufleet_worker.model.source import Source
from ggufleet_worker.model.spec import ModelSpec

FAMILIES: dict[str, Callable[[Source, int], ModelSpec]] = {
    "llama": llama.read_spec,
    "qwen2": qwen2.read_spec,
    "qwen3": qwen3.read_spec,
    "qwen3moe": qwen3.read_spec,
    "qwen3vl": qwen3.read_spec,
    "qwen3vlmoe": qwen3.read_spec,
    "qwen35": qwen35.read_spec,
    "qwen35moe": qwen35.read_spec,
    "phi3": phi3.read_spec,
    "granite": granite.read_spec,
    "granitemoe": granite.read_spec,
    "gemma3": gemma3.read_spec,
    "gemma4": gemma4.read_spec,
    "gpt-oss": gpt_oss.read_spec,
}
"""By `general.architecture`. Each takes the file and the context that the model will be given."""
