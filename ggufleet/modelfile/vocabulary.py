"""Reads the text side of a GGUF file into the message that a worker announces."""

import logging
from dataclasses import dataclass
from typing import TypeVar

from gguf import TokenType

from ggufleet.errors import ModelError
from ggufleet.modelfile import ModelFile
from ggufleet.v1.vocabulary_pb2 import Vocabulary

log = logging.getLogger(__name__)
T = TypeVar("T")

BYTE_LEVEL = "gpt2"
SENTENCEPIECE = "llama"


@dataclass(frozen=True)
class PreTokenizer:
    """How byte-level BPE cuts text into the words that it merges within."""

    patterns: tuple[str, ...]  # each cuts the pieces that the one before left
    whole_words: bool = False  # a word that is a token is taken as it is, without merging
    add_bos: bool = False  # for files that do not say


_SUFFIX = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)"
_GPT4 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"
_GPT4O = rf"(?:{_CASED_WORD}){_SUFFIX}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"

# By the value of tokenizer.ggml.pre.
PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
        "gpt-2 phi-2 olmo": PreTokenizer((_GPT2,)),
        "smollm refact starcoder": PreTokenizer((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3": PreTokenizer((_GPT4,), whole_words=True, add_bos=True),
        "dbrx smaug-bpe": PreTokenizer((_GPT4,)),
        "qwen2 deepseek-r1-qwen": PreTokenizer((_QWEN2,)),
        "gpt-4o": PreTokenizer((_GPT4O,)),
        "tekken": PreTokenizer((_TEKKEN,), whole_words=True, add_bos=True),
    }.items()
    for name in names.split()
}

# Files often declare one end of a turn while the model emits another, and some give these
# markers an ordinary type, so they are known by their spelling.
_TURN_STARTS = frozenset({"<|im_start|>", "<start_of_turn>"})
_TURN_ENDS = frozenset(
    {
        "<|im_end|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end|>",
        "<|endoftext|>",
        "<|end_of_text|>",
        "<end_of_turn>",
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
    }
)


def read_vocabulary(file: ModelFile) -> Vocabulary:
    """Raises ModelError for a vocabulary that is damaged or that no Tokenizer could be built on."""
    kind = file.text("tokenizer.ggml.model")
    pre_tokenizer = _pre_tokenizer(file) if kind == BYTE_LEVEL else ""
    check_supported(kind, pre_tokenizer)
    sentencepiece = kind == SENTENCEPIECE
    tokens = _list(file, "tokens", str)
    if not tokens:
        raise _damaged(file, "tokens", "is empty")

    bos = _token_id(file, "bos", tokens, "<s>" if sentencepiece else None)
    eos = _token_id(file, "eos", tokens, "</s>" if sentencepiece else None)
    unknown = _token_id(file, "unknown", tokens, "<unk>" if sentencepiece else None)
    usually_add_bos = sentencepiece or PRE_TOKENIZERS[pre_tokenizer].add_bos
    declared_ends = (eos, _token_id(file, "eot", tokens), _token_id(file, "eom", tokens))
    ends = _marker_ids(tokens, declared_ends, _TURN_ENDS)
    types = _token_types(file, len(tokens))
    for i in ends + _marker_ids(tokens, (bos,), _TURN_STARTS):
        types[i] = TokenType.CONTROL

    vocabulary = Vocabulary(
        kind=kind,
        pre_tokenizer=pre_tokenizer,
        tokens=tokens,
        token_types=types,
        scores=_list(file, "scores", float, len(tokens)) if sentencepiece else None,
        merges=None if sentencepiece else _list(file, "merges", str),
        bos_id=bos,
        eos_id=eos,
        unknown_id=unknown,
        end_of_turn_ids=ends,
        add_bos=_flag(file, "add_bos_token", usually_add_bos) and bos is not None,
        add_space_prefix=sentencepiece and _flag(file, "add_space_prefix", True),
        chat_template=file.text("tokenizer.chat_template", ""),
        tool_template=file.text("tokenizer.chat_template.tool_use", ""),
    )
    # GGUF has no key for this property of Phi-3's added tokens.
    if sentencepiece and file.architecture == "phi3":
        vocabulary.space_absorbing_ids.extend(
            i
            for i, token in enumerate(tokens)
            if types[i] in (TokenType.CONTROL, TokenType.USER_DEFINED)
            and token not in ("<unk>", "<s>", "<|endoftext|>")
        )
    return vocabulary


def check_supported(kind: str, pre_tokenizer: str) -> None:
    """Raises ModelError for a kind or pre-tokenizer that this release does not know."""
    if kind not in (BYTE_LEVEL, SENTENCEPIECE):
        raise ModelError(
            f"the tokenizer {kind[:80]!r} is not supported: use a model with "
            f"{BYTE_LEVEL!r} (byte-level BPE) or {SENTENCEPIECE!r} (SentencePiece)"
        )
    if kind == BYTE_LEVEL and pre_tokenizer not in PRE_TOKENIZERS:
        raise ModelError(
            f"the pre-tokenizer {pre_tokenizer[:80]!r} is not supported: "
            f"use a model with one of {', '.join(sorted(PRE_TOKENIZERS))}"
        )


def _pre_tokenizer(file: ModelFile) -> str:
    if name := file.text("tokenizer.ggml.pre", ""):
        return name
    log.warning(
        "%s names no pre-tokenizer, so 'default' is used and answers may be worse: "
        "convert the model again",
        file.path,
    )
    return "default"


def _marker_ids(
    tokens: list[str], declared: tuple[int | None, ...], spellings: frozenset[str]
) -> list[int]:
    spelled = {i for i, token in enumerate(tokens) if token in spellings}
    return sorted(spelled.union(i for i in declared if i is not None))


def _token_types(file: ModelFile, count: int) -> list[int]:
    if "tokenizer.ggml.token_type" not in file.metadata:
        return [TokenType.NORMAL] * count
    types = _list(file, "token_type", int, count)
    if strange := set(types) - set(TokenType):
        raise _damaged(file, "token_type", f"holds the unknown type {min(strange)}")
    return list(types)


def _token_id(
    file: ModelFile, name: str, tokens: list[str], usual_spelling: str | None = None
) -> int | None:
    key = f"{name}_token_id"
    if f"tokenizer.ggml.{key}" not in file.metadata:
        return tokens.index(usual_spelling) if usual_spelling in tokens else None
    value = file.integer(f"tokenizer.ggml.{key}")
    if not 0 <= value < len(tokens):
        raise _damaged(file, key, f"is {value}, but there are {len(tokens)} tokens")
    return value


def _list(file: ModelFile, key: str, item: type[T], count: int | None = None) -> list[T]:
    value = file.metadata.get(f"tokenizer.ggml.{key}")
    # A GGUF array has one type, so its first item speaks for all.
    if not isinstance(value, list) or (value and type(value[0]) is not item):
        raise _damaged(file, key, f"is missing or is not a list of {item.__name__}")
    if count is not None and len(value) != count:
        raise _damaged(file, key, f"has {len(value)} entries for {count} tokens")
    return value


def _flag(file: ModelFile, key: str, default: bool) -> bool:
    value = file.metadata.get(f"tokenizer.ggml.{key}", default)
    if not isinstance(value, bool):
        raise _damaged(file, key, "is not true or false")
    return value


def _damaged(file: ModelFile, key: str, problem: str) -> ModelError:
    return ModelError(
        f"{file.path}: tokenizer.ggml.{key} {problem}; download or convert the model again"
    )
