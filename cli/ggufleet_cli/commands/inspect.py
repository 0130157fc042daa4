import math
import re
from collections import Counter
from collections.abc import Iterable

import click
import numpy as np

from ggufleet.client.replies import read_sampling
from ggufleet.errors import ModelError
from ggufleet.modelfile import ModelFile, Tensor, read_model
from ggufleet.modelfile.pooling import pooling_type
from ggufleet.modelfile.sampling_defaults import OPTIONS, PREFIX, read_sampling_defaults
from ggufleet.modelfile.vocabulary import read_vocabulary
from ggufleet_cli.flags import find_model, log_flag, model_argument
from ggufleet_worker.model import load_model
from ggufleet_worker.model.load_encoder import load_encoder

_SIZES = {
    "layers": "block_count",
    "width": "embedding_length",
    "ffn width": "feed_forward_length",
    "heads": "attention.head_count",
    "kv heads": "attention.head_count_kv",
    "head size": "attention.key_length",
    "window": "attention.sliding_window",
    "experts": "expert_count",
    "per token": "expert_used_count",
    "expert ffn": "expert_feed_forward_length",
    "context": "context_length",
}


@click.command()
@model_argument()
@log_flag()
def inspect(model: str) -> None:
    """Print MODEL's family, shapes, types and template, and whether it can run.

    If it cannot, the reason follows and the exit status is 1. Memory is not considered.
    """
    file = read_model(find_model(model))
    _row("file", file.path)
    _row("name", file.name)
    _row("family", file.metadata.get("general.architecture", "none"))
    for label, key in _SIZES.items():
        if size := file.metadata.get(f"{file.metadata.get('general.architecture')}.{key}"):
            _row(label, _by_layer(size) if isinstance(size, list) else size)
    tensors = file.tensors.values()
    _row("parameters", f"{sum(math.prod(tensor.shape) for tensor in tensors):,}")
    _row("types", *_types(tensors))
    _row("tensors", *_shapes(tensors))
    _row("tokenizer", _tokenizer(file))
    _row("sampling", *_sampling(file))
    _row("template", *str(file.metadata.get("tokenizer.chat_template", "")).splitlines())
    if for_tools := file.metadata.get("tokenizer.chat_template.tool_use"):
        _row("for tools", *str(for_tools).splitlines())
    try:
        _load(file)
    except ModelError:
        _row("can run", "no")
        raise
    _row("can run", "yes")


def _load(file: ModelFile) -> None:
    tokens = len(read_vocabulary(file).tokens)
    if pooling := pooling_type(file):
        _row("pooling", pooling.name.lower())
        load_encoder(file, tokens)
    else:
        load_model(file, np.ones(tokens, np.bool_))


def _by_layer(sizes: list[object]) -> str:
    return ", ".join(f"{size} in {count} of the layers" for size, count in Counter(sizes).items())


def _types(tensors: Iterable[Tensor]) -> list[str]:
    sizes = Counter[str]()
    for tensor in tensors:
        sizes[tensor.type.name] += tensor.data.nbytes
    return [f"{name:<8}{size / 2**20:>10,.1f} MiB" for name, size in sizes.most_common()]


def _shapes(tensors: Iterable[Tensor]) -> list[str]:
    """A line for each kind of tensor, in place of one for each layer."""
    counts = Counter(
        (re.sub(r"^blk\.[0-9]+\.", "blk.*.", tensor.name), tensor.shape, tensor.type.name)
        for tensor in tensors
    )
    return [
        f"{name:<32} {' x '.join(map(str, shape)):<16} {type:<8}{count:>4}"
        for (name, shape, type), count in sorted(counts.items())
    ]


def _sampling(file: ModelFile) -> list[str]:
    """A line for each general.sampling.* key, under the name of the option that it sets."""
    usable = read_sampling(read_sampling_defaults(file))
    keys = [key.removeprefix(PREFIX) for key in file.metadata if key.startswith(PREFIX)]
    return [f"{option} {value}" for option, value in usable.items()] + [
        f"{key} {file.metadata[PREFIX + key]} (not used)"
        for key in keys
        if OPTIONS.get(key) not in usable
    ]


def _tokenizer(file: ModelFile) -> str:
    kind, pre, tokens = (
        file.metadata.get(f"tokenizer.ggml.{key}") for key in ("model", "pre", "tokens")
    )
    count = len(tokens) if isinstance(tokens, list) else 0
    return f"{kind or 'none'}, pre-tokenizer {pre or 'none'}, {count:,} tokens"


def _row(label: str, *values: object) -> None:
    for index, value in enumerate(values or ["none"]):
        # A file's text must not steer the terminal.
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))
        click.echo(f"{'' if index else label:<12}{text}".encode())
