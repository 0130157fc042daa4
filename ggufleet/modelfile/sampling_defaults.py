"""Reads the sampling settings that a model's file recommends."""

from ggufleet.errors import RequestError
from ggufleet.modelfile.contents import ModelFile
from ggufleet.sampling import check_penalties, check_sampling
from ggufleet.v1.inference_pb2 import SamplingDefaults

PREFIX = "general.sampling."
OPTIONS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
"""The option that each key sets. The other keys belong to samplers that ggufleet lacks."""


def read_sampling_defaults(file: ModelFile) -> SamplingDefaults:
    """A value that no request could send is left out, since the model runs well without it."""
    defaults = SamplingDefaults()
    for key, option in OPTIONS.items():
        value = file.metadata.get(PREFIX + key)
        if isinstance(value, bool) or not isinstance(value, int | float):
            continue
        if option in ("temperature", "top_k"):
            value = max(value, 0)  # llama.cpp reads a negative one as greedy, or as no limit.
        try:
            one = SamplingDefaults(**{option: value})  # type: ignore[arg-type]
            _check(one)
        except (RequestError, TypeError, ValueError):
            continue
        defaults.MergeFrom(one)
    return defaults


def _check(one: SamplingDefaults) -> None:
    check_sampling(one.temperature, one.top_k, one.top_p if one.HasField("top_p") else 1, one.min_p)
    if one.HasField("repetition_penalty"):
        check_penalties(one.repetition_penalty, 0, 0)
