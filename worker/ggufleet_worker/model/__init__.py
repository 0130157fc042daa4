"""Turns a GGUF file into a `forward` that any back end can run."""

from ggufleet_worker.model.drafters import load_draft_model, load_mtp
from ggufleet_worker.model.load import load_model
from ggufleet_worker.model.transformer import Model

__all__ = ["Model", "load_draft_model", "load_model", "load_mtp"]
