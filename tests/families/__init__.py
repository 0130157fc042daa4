"""Tiny random models of every family, as their makers would publish them and as GGUF files.

A variant is a transformers configuration. `write_variant` converts it by llama.cpp's conventions,
and needs only gguf and numpy.
"""

from gguf import GGMLQuantizationType

from tests.families.metadata import convert_config
from tests.families.tensors import convert_weights
from tests.families.variants import LENGTH, VARIANTS, architecture
from tests.families.weights import random_weights
from tests.tiny import write_tiny_model

__all__ = ["LENGTH", "VARIANTS", "random_weights", "write_variant"]


def write_variant(
    path, name, *, type=GGMLQuantizationType.F32, fuse=(), keys=None, tensors=None, **changes
):
    """Writes `VARIANTS[name] | changes` with matrices of the given type, and returns `path`.

    `fuse` names tensors of tensors.FUSED to write in place of their parts. `keys` (without their
    family's prefix) and `tensors` add entries or replace them; None removes.
    """
    config = VARIANTS[name] | changes
    family = architecture(config)
    settings, rope_tensors = convert_config(config)
    metadata = {f"{family}.{key}": value for key, value in (settings | (keys or {})).items()}
    return write_tiny_model(
        path,
        type=type,
        layers=0,
        tied=True,
        metadata={"general.architecture": family, **metadata},
        tensors=convert_weights(config, fuse) | rope_tensors | (tensors or {}),
    )
