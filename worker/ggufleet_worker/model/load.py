"""Matches a file's tensors to its family's spec."""

import numpy as np
from numpy.typing import NDArray

from ggufleet.modelfile import ModelFile
from ggufleet.modelfile.pooling import ENCODERS
from ggufleet_kernels.weights import Matrix
from ggufleet_worker.model.families import FAMILIES
from ggufleet_worker.model.layers.layer import Layer, load_layer
from ggufleet_worker.model.layers.layer_embedding import load_layer_embeddings
from ggufleet_worker.model.source import Source
from ggufleet_worker.model.transformer import Model


def load_model(file: ModelFile, usable: NDArray[np.bool_], context: int | None = None) -> Model:
    """Returns the model in `file`, or raises a ModelError if any part of it cannot run as trained.

    `usable[i]` says whether token i may be sampled; output rows past its end never may. `context`
    is the trained one by default. Matrices are views of the file, and none is read.
    """
    source = Source(file)
    if file.architecture not in FAMILIES:
        raise source.error(
            f"its family, {file.architecture!r:.40}, is not supported; "
            f"these are: {', '.join(FAMILIES)}, and only to embed or rerank, {', '.join(ENCODERS)}"
        )
    check_unrotated(file, source)
    context = read_context(source, context)
    spec = FAMILIES[file.architecture](source, context)

    embedding = load_token_embedding(source, len(usable))
    rows = embedding.rows
    own_width = spec.layer_embedding_width
    layers: list[Layer] = []
    for index, layer in enumerate(spec.layers):
        layers.append(load_layer(source.layer(index), layer, layers, own_width))
    tied = not source.has_tensor("output.weight")
    model = Model(
        spec=spec,
        context=context,
        embedding=embedding,
        layer_embeddings=(
            load_layer_embeddings(source, rows, len(layers), own_width) if own_width else None
        ),
        layers=tuple(layers),
        output_norm=source.norm("output_norm"),
        output=embedding if tied else source.matrix("output", rows, source.width),
        usable=np.pad(usable, (0, rows - len(usable))),
    )
    source.check_all_used()
    return model


def check_unrotated(file: ModelFile, source: Source) -> None:
    if any(key.startswith("prism.hadamard.") for key in file.metadata):
        raise source.error(
            "its weights are rotated by a Hadamard transform (prism.hadamard.*), and that is not "
            "supported; choose a file in a standard quantization, such as Q4_K_M"
        )


def read_context(source: Source, context: int | None) -> int:
    """Returns `context` if the model was trained for it, or by default the trained one."""
    trained = source.count("context_length")
    context = trained if context is None else context
    if not 0 < context <= trained:
        raise source.error(
            f"a context of {context} tokens was asked for; "
            f"it must be from 1 to the {trained} that the model was trained for"
        )
    return context


def load_token_embedding(source: Source, vocabulary_size: int) -> Matrix:
    rows = len(source.tensor("token_embd.weight").data)
    embedding = source.matrix("token_embd", rows, source.width)
    if rows < vocabulary_size:
        raise source.error(
            f"its vocabulary has {vocabulary_size} tokens, but token_embd.weight has {rows} rows; "
            "convert the model again"
        )
    return embedding
