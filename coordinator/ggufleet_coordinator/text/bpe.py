"""Builds a `tokenizers` encoder, and each token's bytes, from a vocabulary."""

import re

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from ggufleet.modelfile.vocabulary import BYTE_LEVEL, PRE_TOKENIZERS
from ggufleet.v1.vocabulary_pb2 import Vocabulary

_TEXT_TYPES = frozenset({TokenType.NORMAL, TokenType.USER_DEFINED, TokenType.BYTE})
_USER_DEFINED = int(TokenType.USER_DEFINED)  # quicker than the enum, in a loop over all tokens
_SPACE = "\u2581"  # how SentencePiece spells one
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE spells a visible byte as itself, and the others from U+0100 up.
_HIDDEN_BYTES = [*range(33), *range(127, 161), 173]
_TO_LATIN_1 = "".join(map(chr, [*range(256), *_HIDDEN_BYTES]))


def build_encoder(vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    """An encoder that has never heard of the control tokens, so that no text can yield one."""
    tokens, types = list(vocabulary.tokens), list(vocabulary.token_types)
    ids = {token: i for i, token in enumerate(tokens) if types[i] in _TEXT_TYPES and token}
    build = _byte_level if vocabulary.kind == BYTE_LEVEL else _sentencepiece
    encoder = build(vocabulary, ids)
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
    """What each token adds to a text: nothing for control, unknown and unused tokens."""
    spell = _byte_level_bytes if vocabulary.kind == BYTE_LEVEL else _sentencepiece_bytes
    return [
        spell(token, kind) if kind in _TEXT_TYPES else b""
        for token, kind in zip(vocabulary.tokens, vocabulary.token_types, strict=True)
    ]


def _byte_level(vocabulary: Vocabulary, ids: dict[str, int]) -> tokenizers.Tokenizer:
    split = PRE_TOKENIZERS[vocabulary.pre_tokenizer]
    lines = list(vocabulary.merges)
    merges = [line.partition(" ")[::2] for line in lines]
    # The library panics on a merge longer than every token. No text spells this one.
    ids[" " * 4 * max(map(len, lines), default=1)] = len(vocabulary.tokens)
    try:
        model = models.BPE(ids, merges, ignore_merges=split.whole_words)
    except Exception:  # a merge names a missing token: rare, and slow to look for beforehand
        merges = [(a, b) for a, b in merges if a in ids and b in ids and a + b in ids]
        model = models.BPE(ids, merges, ignore_merges=split.whole_words)
    encoder = tokenizers.Tokenizer(model)
    encoder.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return encoder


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
    encoder = tokenizers.Tokenizer(model)
    prefix = [normalizers.Prepend(_SPACE)] if vocabulary.add_space_prefix else []
    encoder.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    return encoder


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
    return token.replace(_SPACE, " ").encode()
