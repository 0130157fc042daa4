"""Builds a `tokenizers` encoder, and each token's bytes, from a vocabulary."""

import re
from functools import partial

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from ggufleet.modelfile.pre_tokenizers import PRE_TOKENIZERS
from ggufleet.modelfile.vocabulary import BYTE_LEVEL, GEMMA4, SENTENCEPIECE, SPACE
from ggufleet.v1.vocabulary_pb2 import Vocabulary

_TEXT_TYPES = frozenset({TokenType.NORMAL, TokenType.USER_DEFINED, TokenType.BYTE})
_USER_DEFINED = int(TokenType.USER_DEFINED)  # an int compares faster, in a loop over all tokens
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE spells a visible byte as itself, and the others from U+0100 up.
_HIDDEN_BYTES = [*range(33), *range(127, 161), 173]
_TO_LATIN_1 = "".join(map(chr, [*range(256), *_HIDDEN_BYTES]))


def build_encoder(vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    """Builds an encoder without the control tokens, so that no text can yield one."""
    tokens, types = list(vocabulary.tokens), list(vocabulary.token_types)
    ids = {token: i for i, token in enumerate(tokens) if types[i] in _TEXT_TYPES and token}
    build = {BYTE_LEVEL: _byte_level, SENTENCEPIECE: _sentencepiece, GEMMA4: _gemma4}
    encoder = build[vocabulary.kind](vocabulary, ids)
    steps: list[normalizers.Normalizer] = [normalizers.NFC()] if vocabulary.normalize_nfc else []
    if vocabulary.kind != BYTE_LEVEL:
        prefix = [normalizers.Prepend(SPACE)] if vocabulary.add_space_prefix else []
        steps += [*prefix, normalizers.Replace(" ", SPACE)]
    if steps:
        encoder.normalizer = normalizers.Sequence(steps)
    absorbing = set(vocabulary.space_absorbing_ids)
    encoder.add_tokens(
        [
            AddedToken(token, normalized=False, rstrip=i in absorbing)
            for i, token in enumerate(tokens)
            if types[i] == _USER_DEFINED and token
        ]
    )
    return encoder


def token_bytes(vocabulary: Vocabulary) -> list[bytes]:
    """Returns the bytes that each token adds to a text. Control and unused tokens add none."""
    spell = _byte_level_bytes if vocabulary.kind == BYTE_LEVEL else _sentencepiece_bytes
    return [
        spell(token, kind) if kind in _TEXT_TYPES else b""
        for token, kind in zip(vocabulary.tokens, vocabulary.token_types, strict=True)
    ]


def _byte_level(vocabulary: Vocabulary, ids: dict[str, int]) -> tokenizers.Tokenizer:
    split = PRE_TOKENIZERS[vocabulary.pre_tokenizer]
    encoder = _merging(ids, list(vocabulary.merges), ignore_merges=split.whole_words)
    encoder.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return encoder


def _gemma4(vocabulary: Vocabulary, ids: dict[str, int]) -> tokenizers.Tokenizer:
    # A run of newlines that is a token is taken whole, so any two parts of one may merge, last.
    merges = list(vocabulary.merges)
    runs = [token for token in ids if not token.strip("\n")]
    implied = {f"{run[:cut]} {run[cut:]}" for run in runs for cut in range(1, len(run))}
    encoder = _merging(ids, merges + sorted(implied.difference(merges)), byte_fallback=True)
    encoder.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    return encoder


def _merging(
    ids: dict[str, int], lines: list[str], ignore_merges: bool = False, byte_fallback: bool = False
) -> tokenizers.Tokenizer:
    """Builds BPE from a file's merges, each of which is two spellings with a space between."""
    bpe = partial(models.BPE, ignore_merges=ignore_merges, byte_fallback=byte_fallback)
    merges = [line.partition(" ")[::2] for line in lines]
    # The library panics on a merge longer than every token, so a long token is added that no
    # text can spell.
    ids[" " * 4 * max(map(len, lines), default=1)] = max(ids.values(), default=0) + 1
    try:
        return tokenizers.Tokenizer(bpe(ids, merges))
    except Exception:  # a merge names a missing token: rare, and slow to look for beforehand
        merges = [(a, b) for a, b in merges if a in ids and b in ids and a + b in ids]
        return tokenizers.Tokenizer(bpe(ids, merges))


def _sentencepiece(vocabulary: Vocabulary, ids: dict[str, int]) -> tokenizers.Tokenizer:
    # SentencePiece joins the neighbours that make the best-scoring token, the leftmost on a tie.
    # Preferring the longer left part settles ties, such as runs of spaces, the same way.
    scores = list(vocabulary.scores)
    merges = [
        (token[:cut], token[cut:])
        for token in ids
        if not _BYTE_TOKEN.fullmatch(token)
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    merges.sort(key=lambda pair: (-scores[ids[pair[0] + pair[1]]], -len(pair[0])))
    unknown = None
    if vocabulary.HasField("unknown_id"):
        unknown = " unknown"  # no text spells it, since the model never sees a plain space
        ids[unknown] = vocabulary.unknown_id
    model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    return tokenizers.Tokenizer(model)


def _byte_level_bytes(token: str, kind: int) -> bytes:
    if kind != _USER_DEFINED:
        try:
            return token.translate(_TO_LATIN_1).encode("latin-1")
        except UnicodeEncodeError:
            pass  # an added token that was not marked as one
    return token.encode()


def _sentencepiece_bytes(token: str, kind: int) -> bytes:
    if byte := _BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(byte[1])
    return token.replace(SPACE, " ").encode()
