"""Writes an encoder's WordPiece or Unigram tokenizer as GGUF metadata, in llama.cpp's spelling.

GGUF names only the kind, so a tokenizer that differs from BERT's or XLM-R's is refused.
"""

import base64
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType
from tokenizers import Tokenizer

from ggufleet.convert.settings import unsupported
from ggufleet.modelfile.vocabulary import LONGEST_WORD, SPACE, UNIGRAM, WORDPIECE

_PADDING_SCORE = -10000.0
_Tokens = dict[int, tuple[str, TokenType]]


def add_encoder_vocabulary(
    writer: GGUFWriter, path: Path, tokenizer: Tokenizer, saved: dict[str, Any], size: int
) -> None:
    """Adds `tokenizer`, whose JSON is `saved`, padded to the model's `size` tokens."""
    kind = saved["model"]["type"]
    if kind not in ("WordPiece", "Unigram"):
        raise unsupported(path, f"its model is {kind}, and must be WordPiece or Unigram")
    added = {each["id"]: each["special"] for each in saved["added_tokens"]}
    types = {True: TokenType.CONTROL, False: TokenType.USER_DEFINED, None: TokenType.NORMAL}
    known = {i: (token, types[added.get(i)]) for token, i in tokenizer.get_vocab().items()}
    if (last := max(known)) >= size:
        cause = f"token {known[last][0]!r} has the id {last}, and 'vocab_size' is only {size}"
        raise unsupported(path, cause)
    _add_frame(writer, path, tokenizer, separators=1 if kind == "WordPiece" else 2)
    if kind == "WordPiece":
        known = _add_wordpiece(writer, path, saved, known)
    else:
        known = _add_unigram(writer, path, saved, known, size)
    listed = [known.get(index) or (f"[PAD{index}]", TokenType.UNUSED) for index in range(size)]
    writer.add_tokenizer_pre("default")
    writer.add_token_list([token for token, _ in listed])
    writer.add_token_types([each for _, each in listed])


def _add_frame(writer: GGUFWriter, path: Path, tokenizer: Tokenizer, separators: int) -> None:
    """Adds the tokens that the tokenizer puts around a text, and between the two of a pair."""
    single, pair = tokenizer.encode("").ids, tokenizer.encode("", "").ids
    if len(single) != 2 or pair != single + single[1:] * separators:
        cause = f"it frames a text with the ids {single} and a pair with {pair}, unlike its kind"
        raise unsupported(path, cause)
    first, last = single
    writer.add_bos_token_id(first)
    writer.add_eos_token_id(last)
    writer.add_sep_token_id(last)
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(separators > 1)


def _add_wordpiece(
    writer: GGUFWriter, path: Path, saved: dict[str, Any], known: _Tokens
) -> _Tokens:
    model, normalizer = saved["model"], saved["normalizer"] or {}
    usual = (
        normalizer.get("type") == "BertNormalizer"
        and normalizer["clean_text"]
        and normalizer["handle_chinese_chars"]
        and saved["pre_tokenizer"] == {"type": "BertPreTokenizer"}
        and model["continuing_subword_prefix"] == "##"
        and model["max_input_chars_per_word"] == LONGEST_WORD
        and model["unk_token"] in model["vocab"]
    )
    if not usual:
        raise unsupported(path, "it normalizes or splits text unlike BERT's tokenizer")
    lowercase, strip_accents = normalizer["lowercase"], normalizer["strip_accents"]
    writer.add_tokenizer_model(WORDPIECE)
    writer.add_unk_token_id(model["vocab"][model["unk_token"]])
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", lowercase)
    if strip_accents is not None:
        writer.add_bool("tokenizer.ggml.normalizer.strip_accents", strip_accents)

    def spell(token: str, kind: TokenType) -> str:
        if kind == TokenType.CONTROL:
            return token
        return token[2:] if token.startswith("##") else SPACE + token

    return {index: (spell(token, kind), kind) for index, (token, kind) in known.items()}


def _add_unigram(
    writer: GGUFWriter, path: Path, saved: dict[str, Any], known: _Tokens, size: int
) -> _Tokens:
    model = saved["model"]
    normalizers = _steps(saved["normalizer"], "normalizers")
    splitters = _steps(saved["pre_tokenizer"], "pretokenizers")
    usual = (
        all(each["type"] in ("Precompiled", "Strip") or _joins_spaces(each) for each in normalizers)
        and [each["type"] for each in splitters if each["type"] != "WhitespaceSplit"]
        == ["Metaspace"]
        and splitters[-1].get("prepend_scheme") == "always"
        and model["unk_id"] is not None
        and not model["byte_fallback"]
    )
    if not usual:
        raise unsupported(path, "it normalizes or splits text unlike XLM-R's tokenizer")
    scores = [score for _, score in model["vocab"]]
    writer.add_tokenizer_model(UNIGRAM)
    writer.add_unk_token_id(unknown := model["unk_id"])
    writer.add_token_scores(scores + [_PADDING_SCORE] * (size - len(scores)))
    writer.add_add_space_prefix(True)
    writer.add_remove_extra_whitespaces(True)
    if maps := [
        each["precompiled_charsmap"] for each in normalizers if "precompiled_charsmap" in each
    ]:
        writer.add_precompiled_charsmap(base64.b64decode(maps[0]))
    return known | {unknown: (known[unknown][0], TokenType.UNKNOWN)}


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return list(part.get(key, [part])) if part else []


def _joins_spaces(normalizer: dict[str, Any]) -> bool:
    return normalizer.get("pattern") == {"Regex": " {2,}"} and normalizer["content"] in (" ", SPACE)
