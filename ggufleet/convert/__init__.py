"""Converts Llama, Mistral and Granite models from safetensors to GGUF."""

from ggufleet.convert.writer import QUANTS, convert

__all__ = ["QUANTS", "convert"]
