"""Converts Llama, Mistral, Granite, BERT and XLM-R models from safetensors to GGUF."""

from ggufleet.convert.writer import QUANTS, convert

__all__ = ["QUANTS", "convert"]
