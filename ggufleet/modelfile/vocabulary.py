"""Reads the text side of a GGUF file into the message that a worker announces."""

import logging
from typing import TypeVar

import numpy as np
from gguf import PoolingType, TokenType
from numpy.typing import NDArray

from ggufleet.errors import ModelError
from ggufleet.modelfile import ModelFile
from ggufleet.modelfile.pre_tokenizers import PRE_TOKENIZERS as PRE_TOKENIZERS
from ggufleet.modelfile.pre_tokenizers import PreTokenizer as PreTokenizer
from ggufleet.modelfile.sampling_defaults import read_sampling_defaults
from ggufleet.v1.vocabulary_pb2 import Vocabulary

log = logging.getLogger(__name__)
T = TypeVar("T")

BYTE_LEVEL = "gpt2"
SENTENCEPIECE = "llama"
GEMMA4 = "gemma4"
WORDPIECE = "bert"
UNIGRAM = "t5"

SPACE = "\u2581"
"""How every kind but byte-level BPE spells the space before a word."""

LONGEST_WORD = 100
"""WordPiece makes one unknown token of a word with more characters."""

# Files often declare one end of a turn while the model emits another, and some give these
# markers an ordinary type, so they are known by their spelling.
_TURN_STARTS = frozenset({"<|im_start|>", "<start_of_turn>", "<|turn>"})
_TURN_ENDS = frozenset(
    {"<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>"}
    | {"<|endoftext|>", "<|end_of_text|>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "[e~["}
    | {"<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"}
    | {"<|return|>", "<|call|>", "<|calls|>", "<|flush|>"}
    # A code model that starts on another file has finished this one.
    | {"<|file_sep|>", "<|repo_name|>", "<|fim_repo|>", "<|fim_pad|>", "<|plamo:file_separator|>"}
)
# These end a turn only as control tokens. To Qwen and Gemma, "</s>" is an HTML tag.
_CONTROL_TURN_ENDS = frozenset(
    {"</s>", "<eos>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<PAD>", "[PAD]"}
    | {"<fim-pad>", "<fim_pad>", "<fim-repo>", "<REPO>", "<reponame>"}
)
# Where a vocabulary has either pair (gpt-oss, Solar Open), a reply is several messages, and
# <|end|> closes one of them without ending the turn.
_CHANNEL_ENDS = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})


def read_vocabulary(file: ModelFile) -> Vocabulary:
    """Raises ModelError for a vocabulary that is damaged or that no Tokenizer could be built on."""
    kind = file.text("tokenizer.ggml.model")
    pre_tokenizer = _pre_tokenizer(file) if kind == BYTE_LEVEL else ""
    check_supported(kind, pre_tokenizer)
    sentencepiece = kind == SENTENCEPIECE
    tokens = _list(file, "tokens", str)
    if not tokens:
        raise _damaged(file, "tokens", "is empty")
    if kind in (WORDPIECE, UNIGRAM):
        return _encoder_vocabulary(file, kind, tokens)

    bos = _token_id(file, "bos", tokens, "<s>" if sentencepiece else None)
    eos = _token_id(file, "eos", tokens, "</s>" if sentencepiece else None)
    unknown = _token_id(file, "unknown", tokens, "<unk>" if sentencepiece else None)
    usually_add_bos = kind != BYTE_LEVEL or PRE_TOKENIZERS[pre_tokenizer].add_bos
    # Early Gemma 4 files say that the model takes no BOS, and it writes nonsense without one.
    add_bos = kind == GEMMA4 or _flag(file, "add_bos_token", usually_add_bos)
    types = _token_types(file, len(tokens))
    ends = _end_ids(file, tokens, types, eos)
    for i in ends + _marker_ids(tokens, (bos,), _TURN_STARTS):
        types[i] = TokenType.CONTROL
    if any(pair <= {tokens[i] for i in ends} for pair in _CHANNEL_ENDS):
        ends = [i for i in ends if tokens[i] != "<|end|>"]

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
        add_bos=add_bos and bos is not None,
        add_space_prefix=sentencepiece and _flag(file, "add_space_prefix", True),
        chat_template=file.text("tokenizer.chat_template", ""),
        tool_template=file.text("tokenizer.chat_template.tool_use", ""),
        normalize_nfc=_flag(file, "normalizer.nfc", False),
        suppressed_ids=_suppressed_ids(file, len(tokens)),
        sampling_defaults=read_sampling_defaults(file),
        closing_id=_closing_id(file, tokens, eos),
        rerank_template=file.text("tokenizer.chat_template.rerank", ""),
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


def sampling_mask(vocabulary: Vocabulary) -> NDArray[np.bool_]:
    """Whether each token may be sampled: all but the unused ones and those the file suppresses."""
    mask: NDArray[np.bool_] = np.array(vocabulary.token_types) != TokenType.UNUSED
    mask[list(vocabulary.suppressed_ids)] = False
    return mask


def check_supported(kind: str, pre_tokenizer: str) -> None:
    """Raises ModelError for a kind or pre-tokenizer that this release does not know."""
    if kind not in (BYTE_LEVEL, SENTENCEPIECE, GEMMA4, WORDPIECE, UNIGRAM):
        raise ModelError(
            f"the tokenizer {kind[:80]!r} is not supported: use a model with "
            f"{BYTE_LEVEL!r} (byte-level BPE), {SENTENCEPIECE!r} (SentencePiece), {GEMMA4!r}, "
            f"{WORDPIECE!r} (WordPiece) or {UNIGRAM!r} (Unigram)"
        )
    if kind == BYTE_LEVEL and pre_tokenizer not in PRE_TOKENIZERS:
        raise ModelError(
            f"the pre-tokenizer {pre_tokenizer[:80]!r} is not supported: "
            f"use a model with one of {', '.join(sorted(PRE_TOKENIZERS))}"
        )


def _encoder_vocabulary(file: ModelFile, kind: str, tokens: list[str]) -> Vocabulary:
    """BERT and XLM-R always frame a text and split it at spaces.

    Converters of different years disagree in the keys that would say so, so those are not read.
    """
    usual = ("[CLS]", "[SEP]", "[UNK]") if kind == WORDPIECE else ("<s>", "</s>", "<unk>")
    keys = ("cls", "bos"), ("seperator", "eos"), ("unknown",)  # GGUF's own spelling
    types, special = _token_types(file, len(tokens)), []
    for names, spelling in zip(keys, usual, strict=True):
        declared = (_token_id(file, name, tokens) for name in names)
        token = next((each for each in declared if each is not None), None)
        if token is None and (token := _token_id(file, names[-1], tokens, spelling)) is None:
            raise _damaged(file, f"{names[-1]}_token_id", "is missing")
        special.append(token)
        types[token] = TokenType.CONTROL
    first, last, unknown = special
    vocabulary = Vocabulary(
        kind=kind,
        tokens=tokens,
        token_types=types,
        bos_id=first,
        eos_id=last,
        closing_id=last,
        unknown_id=unknown,
        add_bos=True,
        add_space_prefix=True,
    )
    if kind == WORDPIECE:
        vocabulary.lowercase = _flag(file, "normalizer.lowercase", True)
        vocabulary.strip_accents = _flag(file, "normalizer.strip_accents", vocabulary.lowercase)
    else:
        vocabulary.scores.extend(_list(file, "scores", float, len(tokens)))
        if "tokenizer.ggml.precompiled_charsmap" in file.metadata:  # Its bytes may be signed.
            values = _list(file, "precompiled_charsmap", int)
            vocabulary.precompiled_charsmap = np.array(values).astype(np.uint8).tobytes()
    return vocabulary


def _closing_id(file: ModelFile, tokens: list[str], eos: int | None) -> int | None:
    """Qwen3-Embedding pools at <|endoftext|>, which its early files neither add nor call EOS."""
    pools_last = file.metadata.get("qwen3.pooling_type") == PoolingType.LAST
    if pools_last and "<|endoftext|>" in tokens:
        return tokens.index("<|endoftext|>")
    return eos if file.metadata.get("tokenizer.ggml.add_eos_token") is True else None


def _pre_tokenizer(file: ModelFile) -> str:
    if name := file.text("tokenizer.ggml.pre", ""):
        return name
    log.warning(
        "%s names no pre-tokenizer, so 'default' is used and answers may be worse: "
        "convert the model again",
        file.path,
    )
    return "default"


def _end_ids(file: ModelFile, tokens: list[str], types: list[int], eos: int | None) -> list[int]:
    keys = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")
    declared = [_token_id(file, key, tokens) for key in keys]
    controls = [
        i for i in _marker_ids(tokens, (), _CONTROL_TURN_ENDS) if types[i] == TokenType.CONTROL
    ]
    return _marker_ids(tokens, (eos, *declared, *controls), _TURN_ENDS)


def _suppressed_ids(file: ModelFile, count: int) -> list[int]:
    if "tokenizer.ggml.suppress_tokens" not in file.metadata:
        return []
    # A file with only a model's text side may still list the ids of its image tokens.
    return sorted({i for i in _list(file, "suppress_tokens", int) if 0 <= i < count})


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
    # A GGUF array has one type, so only its first item is checked.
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
