"""Writes the GGUF file, with one tensor in memory at a time."""

import math
import os
import secrets
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, LlamaFileType
from numpy.typing import NDArray
from tqdm import tqdm

from ggufleet.convert.bert import Bert, XlmRoberta
from ggufleet.convert.checkpoint import read_checkpoint, to_float32
from ggufleet.convert.granite import Granite, GraniteMoe
from ggufleet.convert.llama import Llama, Weight
from ggufleet.convert.pooling import POOLING_FILES
from ggufleet.convert.settings import read_settings
from ggufleet.convert.vocabulary import add_vocabulary
from ggufleet.errors import ModelError

# Part of a cached file's path. Raise it whenever the same source would give another file.
FORMAT_VERSION = 1
# What a conversion reads besides the weights.
SETTINGS_FILES = (
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    *POOLING_FILES,
)
PARTIAL_SUFFIX = ".partial"

_MODEL_TYPES: dict[str, type[Llama | Bert]] = {
    "llama": Llama,
    "mistral": Llama,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "bert": Bert,
    "xlm-roberta": XlmRoberta,
}
# Rounding would change a router's picks, and llama.cpp reads BERT's small tables only as F32.
_EXACT = ".ffn_gate_inp.", "position_embd.", "token_types.", "cls."
_FILE_TYPES = {
    "F16": LlamaFileType.MOSTLY_F16,
    "BF16": LlamaFileType.MOSTLY_BF16,
    "F32": LlamaFileType.ALL_F32,
    "Q8_0": LlamaFileType.MOSTLY_Q8_0,
}
QUANTS = tuple(_FILE_TYPES)
_LARGEST = {GGMLQuantizationType.F16: 65504, GGMLQuantizationType.Q8_0: 65504 * 127}
_ROWS_AT_ONCE = 1024


def convert(source: Path, target: Path, quant: str = "F16") -> None:
    """Converts a Hugging Face folder. `target` appears, or is replaced, only once it is whole.

    Matrices get the type `quant`, one of QUANTS in either case, or F16 if their rows do not divide
    into Q8_0's blocks. Vectors, routers, rank heads and the embeddings of positions and segments
    are F32. Raises ModelError for a model that GGUF would not describe faithfully.
    """
    quant = quant.upper()
    if quant not in QUANTS:
        raise ModelError(f"cannot convert to {quant!r}; choose one of {', '.join(QUANTS)}")
    try:
        if not source.is_dir():
            raise ModelError(f"{source} is not a folder; give the one that holds config.json")
        if not target.parent.is_dir() or (target.exists() and not target.is_file()):
            raise ModelError(f"cannot write {target}; give a file's path in a folder that exists")
        model, writer = describe(source)
        writer.add_file_type(_FILE_TYPES[quant])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _write(writer, model.weights(read_checkpoint(source)), GGMLQuantizationType[quant], target)
    except OSError as error:
        raise ModelError(f"cannot convert {source} to {target}: {error}") from error


def describe(source: Path) -> tuple[Llama | Bert, GGUFWriter]:
    """Reads SETTINGS_FILES alone, so a model can be refused before its weights are downloaded."""
    config = read_settings(source / "config.json")
    if (model_type := str(config.get("model_type"))) not in _MODEL_TYPES:
        raise config.refusal("model_type", " or ".join(map(repr, _MODEL_TYPES)))
    model = _MODEL_TYPES[model_type](config)
    writer = GGUFWriter(None, model.architecture)
    model.add_metadata(writer)
    add_vocabulary(writer, config, model.vocabulary_size)
    return model, writer


def _write(
    writer: GGUFWriter, weights: list[Weight], quant: GGMLQuantizationType, target: Path
) -> None:
    kinds = [_type_for(weight, quant) for weight in weights]
    for weight, kind in zip(weights, kinds, strict=True):
        shape = gguf.quant_shape_to_byte_shape(weight.values.shape, kind)
        writer.add_tensor_info(weight.name, shape, np.dtype(np.uint8), math.prod(shape), kind)
    partial = target.with_name(f"{target.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        with closing(writer):
            writer.write_header_to_file(partial)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            progress = tqdm(weights, "Converting", unit="tensor", leave=False, disable=None)
            for weight, kind in zip(progress, kinds, strict=True):
                writer.write_tensor_data(_encode(weight, kind))
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _type_for(weight: Weight, quant: GGMLQuantizationType) -> GGMLQuantizationType:
    shape = weight.values.shape
    if len(shape) == 1 or any(part in weight.name for part in _EXACT):
        return GGMLQuantizationType.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[quant]
    return GGMLQuantizationType.F16 if shape[-1] % block_size else quant


def _encode(weight: Weight, kind: GGMLQuantizationType) -> NDArray[np.uint8]:
    size = math.prod(gguf.quant_shape_to_byte_shape(weight.values.shape, kind))
    encoded = np.empty(size, np.uint8).reshape(len(weight.order), -1)
    for start in range(0, len(encoded), _ROWS_AT_ONCE):
        chunk = slice(start, start + _ROWS_AT_ONCE)
        rows = to_float32(weight.values[weight.order[chunk]])
        largest = np.abs(rows).max()
        if not np.isfinite(largest):
            raise ModelError(f"tensor {weight.name!r} holds {largest}; download the model again")
        if largest > _LARGEST.get(kind, math.inf):
            raise ModelError(
                f"tensor {weight.name!r} holds {largest:g}, too large for {kind.name}; "
                "convert to BF16 or F32"
            )
        encoded[chunk] = gguf.quantize(rows.reshape(len(rows), -1), kind).view(np.uint8)
    return encoded
