"""Recognises the normalizer and the pre-tokenizer of a tokenizer.json.

GGUF stores only a name for them, so anything but an exact match is refused.
"""

import json
from pathlib import Path
from typing import Any

from ggufleet.convert.settings import unsupported

_Step = tuple[Any, ...]

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN2 = _LLAMA3.replace(r"\p{N}{1,3}", r"\p{N}")
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTES = ("ByteLevel",)
_WHOLE_WORDS = ("ignore_merges",)
_MARK_SPACES = ("Replace", " ", "▁")

_BYTE_LEVEL_NAMES: dict[tuple[_Step, ...], str] = {
    (("Split", _GPT2), _BYTES): "gpt-2",
    (("Digits",), ("Split", _GPT2), _BYTES): "smollm",
    (("Split", _LLAMA3), _BYTES, _WHOLE_WORDS): "llama-bpe",
    (("Split", _LLAMA3), _BYTES): "dbrx",
    (("Split", _QWEN2), _BYTES): "qwen2",
    (("NFC",), ("Split", _QWEN2), _BYTES): "qwen2",
    (("Split", _TEKKEN), _BYTES, _WHOLE_WORDS): "tekken",
}
_SENTENCEPIECE_PREFIXES: dict[tuple[_Step, ...], bool] = {
    (("Prepend", "▁"), _MARK_SPACES): True,
    (_MARK_SPACES,): False,
}


def byte_level_name(path: Path, tokenizer: dict[str, Any]) -> str:
    """Returns tokenizer.ggml.pre for a tokenizer as the `tokenizers` library saves it."""
    steps = _all_steps(tokenizer)
    if steps not in _BYTE_LEVEL_NAMES:
        known = ", ".join(sorted(set(_BYTE_LEVEL_NAMES.values())))
        raise unsupported(path, f"its pre-tokenizer, {_spell(steps)}, is none of {known}")
    return _BYTE_LEVEL_NAMES[steps]


def sentencepiece_prefixes_space(path: Path, tokenizer: dict[str, Any]) -> bool:
    steps = _all_steps(tokenizer)
    if steps not in _SENTENCEPIECE_PREFIXES:
        raise unsupported(path, f"its pre-tokenizer, {_spell(steps)}, is not SentencePiece's")
    return _SENTENCEPIECE_PREFIXES[steps]


def _all_steps(tokenizer: dict[str, Any]) -> tuple[_Step, ...]:
    last = [_WHOLE_WORDS] if tokenizer["model"]["ignore_merges"] else []
    return (*_steps(tokenizer["normalizer"]), *_steps(tokenizer["pre_tokenizer"]), *last)


def _steps(stage: dict[str, Any] | None) -> list[_Step]:
    """Flattens a normalizer or a pre-tokenizer, so that equal ones are spelled alike."""
    match stage:
        case None:
            return []
        case {"normalizers": stages} | {"pretokenizers": stages}:
            return [step for stage in stages for step in _steps(stage)]
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
            return [("Split", _GPT2), _BYTES] if splits else [_BYTES]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"} | {
            "type": "Split",
            "pattern": {"Regex": pattern},
            "behavior": "Removed",
            "invert": True,
        }:  # these two split alike, since every known pattern matches all of a text
            return [("Split", pattern)]
        case {"type": "Digits", "individual_digits": True} | {"type": "NFC"}:
            return [(stage["type"],)]
        case {"type": "Prepend", "prepend": prefix}:
            return [("Prepend", prefix)]
        case {"type": "Replace", "pattern": {"String": old}, "content": new}:
            return [("Replace", old, new)]
        case {"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": scheme}:
            return [_MARK_SPACES] if scheme == "never" else [("Prepend", "▁"), _MARK_SPACES]
        case _:
            return [(json.dumps(stage),)]


def _spell(steps: tuple[_Step, ...]) -> str:
    return repr(" + ".join(" ".join(step)[:70] for step in steps)[:300])
