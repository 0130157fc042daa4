"""Matches an embedding or reranking model's file to its family."""

from ggufleet.modelfile import ModelFile
from ggufleet.modelfile.pooling import pooling_type
from ggufleet_worker.model.encoder import Encoder
from ggufleet_worker.model.families import bert, qwen3_pooling
from ggufleet_worker.model.load import check_unrotated, load_token_embedding, read_context
from ggufleet_worker.model.source import Source

POOLING_FAMILIES = {
    "bert": bert.load_bert,
    "nomic-bert": bert.load_nomic_bert,
    "qwen3": qwen3_pooling.load_qwen3,
}

_DEFAULT_CONTEXT = 8192  # An input runs whole, so the workspace grows with the longest.


def load_encoder(file: ModelFile, vocabulary_size: int, context: int | None = None) -> Encoder:
    """Returns the model in `file`, or raises a ModelError if any part of it cannot run as trained.

    `context` is by default the trained one, up to 8,192.
    """
    source = Source(file)
    if not (pooling := pooling_type(file)):
        raise source.error("it is no embedding or reranking model")
    check_unrotated(file, source)
    context = read_context(source, context or min(source.count("context_length"), _DEFAULT_CONTEXT))
    table = load_token_embedding(source, vocabulary_size)
    encoder = POOLING_FAMILIES[file.architecture](source, table, context, pooling)
    source.check_all_used()
    return encoder
