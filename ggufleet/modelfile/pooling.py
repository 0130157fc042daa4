"""Tells embedding and reranking models from those that generate."""

from gguf import PoolingType

from ggufleet.errors import ModelError
from ggufleet.modelfile.contents import ModelFile

ENCODERS = "bert", "nomic-bert"
_DECODERS = ("qwen3",)  # which generate, unless the file says how to pool


def pooling_type(file: ModelFile) -> PoolingType | None:
    """How the model pools an input, or None if it generates or is of an unknown family."""
    family = file.architecture
    if family not in ENCODERS + _DECODERS:
        return None
    if "cls.output.weight" in file.tensors:  # Rerankers' files often have no pooling_type.
        return PoolingType.RANK
    key = f"{family}.pooling_type"
    number = file.integer(key, 0)
    if not number and family in _DECODERS:
        return None
    if number not in (PoolingType.MEAN, PoolingType.CLS, PoolingType.LAST):
        problem = (
            "it is marked as a reranker, but has no tensor cls.output.weight to score with"
            if number == PoolingType.RANK
            else f"{key} is {file.metadata.get(key, 'missing')}, so it does not say how to pool"
        )
        raise ModelError(
            f"cannot run {file.path}: {problem}; convert the model again from its own repository"
        )
    return PoolingType(number)
