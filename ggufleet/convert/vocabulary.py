"""Writes a Hugging Face tokenizer and its chat template as GGUF metadata."""

import json
import re
from itertools import takewhile
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType
from tokenizers import Tokenizer

from ggufleet.convert.encoder_vocabulary import add_encoder_vocabulary
from ggufleet.convert.settings import Settings, read_settings, read_text, unsupported
from ggufleet.convert.splitting import byte_level_name, sentencepiece_prefixes_space
from ggufleet.errors import ModelError

_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
# Some tokenizers leave the marks of their chat format unflagged, which would let text spell them.
_LOOKS_LIKE_CONTROL = re.compile(r"<[|\uff5c].+[|\uff5c]>")
# Readers of GGUF end a turn at these whether or not the file says so.
_WELL_KNOWN_ENDS = ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>")


def add_vocabulary(writer: GGUFWriter, config: Settings, size: int) -> None:
    """Adds the tokenizer that lies beside `config`, padded to the model's `size` tokens."""
    path = config.path.with_name("tokenizer.json")
    tokenizer = _load(path)
    saved = json.loads(tokenizer.to_str())  # the library has validated it and added defaults
    if writer.arch == "bert":
        add_encoder_vocabulary(writer, path, tokenizer, saved, size)
        return
    settings = _read_tokenizer_settings(path.parent)
    model = saved["model"]
    if model["type"] != "BPE":
        raise unsupported(path, f"its model is {model['type']}, and must be BPE")

    tokens, types = _list_tokens(path, saved, settings, size)
    if model["byte_fallback"]:
        prefixes_space = sentencepiece_prefixes_space(path, saved)
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_add_space_prefix(settings.flag("add_prefix_space", prefixes_space))
        writer.add_token_scores(_scores(path, tokens, types, model["merges"]))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(byte_level_name(path, saved))
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_token_list(tokens)
    writer.add_token_types(types)

    _add_bos(writer, tokenizer, tokens, settings, config)
    _add_ends(writer, tokens, settings, config)
    if TokenType.UNKNOWN in types:
        writer.add_unk_token_id(types.index(TokenType.UNKNOWN))
    if template := _chat_template(settings):
        writer.add_chat_template(template)
    if for_tools := _listed_template(settings, "tool_use"):
        writer.add_string("tokenizer.chat_template.tool_use", for_tools)


def _load(path: Path) -> Tokenizer:
    file = read_settings(path)
    model = file.section("model")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key) and "merges" in model.values:  # BPE would panic on a stray prefix
            raise unsupported(path, f"it sets {key!r}")
    try:
        tokenizer = Tokenizer.from_str(json.dumps(file.values))
    except Exception as error:  # the library has no narrower class
        raise ModelError(
            f"{path} is not a tokenizer ({str(error)[:200]!r}); download it again"
        ) from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _read_tokenizer_settings(folder: Path) -> Settings:
    settings = read_settings(folder / "tokenizer_config.json", optional=True)
    older = read_settings(folder / "special_tokens_map.json", optional=True)
    # transformers prefers the older file, unless the newer one lists the added tokens.
    if settings.get("added_tokens_decoder") is None:
        return Settings(settings.path, settings.values | older.values)
    return Settings(settings.path, older.values | settings.values)


def _list_tokens(
    path: Path, saved: dict[str, Any], settings: Settings, size: int
) -> tuple[list[str], list[TokenType]]:
    model = saved["model"]
    known = {index: (token, TokenType.NORMAL) for token, index in model["vocab"].items()}
    for index, added in _added_tokens(path, saved, settings):
        token = added.get("content")
        if type(token) is not str:
            raise added.refusal("content", "text")
        if index in known and known[index][0] != token:
            cause = f"the id {index} is both {token!r} and {known[index][0]!r}"
            raise unsupported(added.path, cause)
        for option in ("lstrip", "rstrip", "single_word"):
            if added.flag(option):
                raise unsupported(added.path, f"GGUF cannot record {option!r} for {token!r}")
        is_control = added.flag("special") or _LOOKS_LIKE_CONTROL.fullmatch(token)
        known[index] = token, TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    if model["byte_fallback"]:
        if missing := _BYTE_TOKENS - model["vocab"].keys():
            raise unsupported(path, f"it has no token {min(missing)} to fall back on")
        known |= {model["vocab"][token]: (token, TokenType.BYTE) for token in _BYTE_TOKENS}
        if (unknown := model["unk_token"]) in model["vocab"]:
            known[model["vocab"][unknown]] = unknown, TokenType.UNKNOWN
    if (last := max(known, default=0)) >= size:
        cause = f"token {known[last][0]!r} has the id {last}, and 'vocab_size' is only {size}"
        raise unsupported(path, cause)
    listed = [known.get(index) or (f"[PAD{index}]", TokenType.UNUSED) for index in range(size)]
    return [token for token, _ in listed], [kind for _, kind in listed]


def _added_tokens(
    path: Path, saved: dict[str, Any], settings: Settings
) -> list[tuple[int, Settings]]:
    """Lists the added tokens of tokenizer.json, then of tokenizer_config.json, which may differ."""
    added = [(token["id"], Settings(path, token)) for token in saved["added_tokens"]]
    listed = settings.section("added_tokens_decoder")
    if not all(index.isdecimal() for index in listed.values):
        raise settings.refusal("added_tokens_decoder", "a map from ids to tokens")
    return added + [(int(index), listed.section(index)) for index in listed.values]


def _scores(
    path: Path, tokens: list[str], types: list[TokenType], merges: list[list[str]]
) -> list[float]:
    """Turns BPE merges into SentencePiece scores, or refuses merges that no scores can express.

    SentencePiece joins whichever neighbours make the token with the best score. Merges do the
    same only if they list every way to join two tokens into a third.
    """
    pieces = {token for token, kind in zip(tokens, types, strict=True) if kind == TokenType.NORMAL}
    pairs = {(left, right) for left, right in merges}
    for token in sorted(pieces):
        for cut in range(1, len(token)):
            pair = token[:cut], token[cut:]
            if pieces.issuperset(pair) and pair not in pairs:
                raise unsupported(path, f"it lacks the merge {pair}, which SentencePiece implies")
    ranks: dict[str, int] = {}
    for left, right in merges:
        ranks.setdefault(left + right, len(ranks))
    return [-float(ranks.get(token, len(ranks))) for token in tokens]


def _add_bos(
    writer: GGUFWriter,
    tokenizer: Tokenizer,
    tokens: list[str],
    settings: Settings,
    config: Settings,
) -> None:
    encoding = tokenizer.encode("a")
    marked = zip(encoding.ids, encoding.sequence_ids, strict=True)
    before = [index for index, _ in takewhile(lambda pair: pair[1] is None, marked)]
    starts = _named(settings, "bos_token", tokens) or before[:1]
    starts = starts or _ids(config, "bos_token_id", tokens)[:1]
    if before and before != starts:
        cause = f"it starts a text with the ids {before}, and GGUF allows only {starts} there"
        raise unsupported(config.path.with_name("tokenizer.json"), cause)
    writer.add_add_bos_token(bool(starts) and settings.flag("add_bos_token", bool(before)))
    if starts:
        writer.add_bos_token_id(starts[0])


def _add_ends(writer: GGUFWriter, tokens: list[str], settings: Settings, config: Settings) -> None:
    generation = read_settings(config.path.with_name("generation_config.json"), optional=True)
    declared = _ids(generation, "eos_token_id", tokens) or _ids(config, "eos_token_id", tokens)
    ends = list(dict.fromkeys(_named(settings, "eos_token", tokens) + declared))
    if not ends:
        raise config.refusal("eos_token_id", "a token's id")
    keys = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    if len(ends) > len(keys):
        ends[1:] = [index for index in ends[1:] if tokens[index] not in _WELL_KNOWN_ENDS]
    if len(ends) > len(keys):
        cause = f"it has {len(ends)} end-of-turn tokens, and GGUF can name {len(keys)}"
        raise unsupported(config.path.parent, cause)
    for add, index in zip(keys, ends, strict=False):
        add(index)


def _named(settings: Settings, key: str, tokens: list[str]) -> list[int]:
    """The id of the token that `key` spells, if it is set."""
    token = settings.get(key)
    if type(token) is dict:
        token = token.get("content")
    if token and token not in tokens:
        raise settings.refusal(key, "a token of the vocabulary")
    return [tokens.index(token)] if token else []


def _ids(settings: Settings, key: str, tokens: list[str]) -> list[int]:
    value = settings.get(key, [])
    ids = value if type(value) is list else [value]
    if not all(type(index) is int and 0 <= index < len(tokens) for index in ids):
        raise settings.refusal(key, f"made of ids below {len(tokens)}")
    return ids


def _chat_template(settings: Settings) -> str:
    if (path := settings.path.with_name("chat_template.jinja")).exists():
        return read_text(path)
    template = _listed_template(settings, "default") or settings.get("chat_template", "")
    if type(template) is not str:
        raise settings.refusal("chat_template", "a template, or a list with one named 'default'")
    return template


def _listed_template(settings: Settings, name: str) -> str:
    choices = settings.get("chat_template")
    for choice in choices if type(choices) is list else []:
        if type(choice) is dict and choice.get("name") == name:
            return template if type(template := choice.get("template")) is str else ""
    return ""
