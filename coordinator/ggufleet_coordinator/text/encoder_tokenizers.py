"""Builds the `tokenizers` encoders of BERT (WordPiece) and XLM-R (Unigram) from a vocabulary.

As in bpe.py, control tokens are left out, so that no text can yield one.
"""

import tokenizers
from gguf import TokenType
from tokenizers import models, normalizers, pre_tokenizers

from ggufleet.errors import ModelError
from ggufleet.modelfile.vocabulary import LONGEST_WORD, SPACE
from ggufleet.v1.vocabulary_pb2 import Vocabulary

_TEXT_TYPES = frozenset({int(TokenType.NORMAL), int(TokenType.USER_DEFINED)})


def build_wordpiece(vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    """GGUF marks a word's first piece with SPACE, where WordPiece marks the others with ##."""
    pieces = [
        token[1:] if token.startswith(SPACE) and token != SPACE else f"##{token}"
        for token in vocabulary.tokens
    ]
    types = list(vocabulary.token_types)
    ids = {piece: i for i, piece in enumerate(pieces) if types[i] in _TEXT_TYPES}
    unknown = " unknown"  # No word spells it, since words have no spaces.
    ids[unknown] = vocabulary.unknown_id
    model = models.WordPiece(ids, unk_token=unknown, max_input_chars_per_word=LONGEST_WORD)
    encoder = tokenizers.Tokenizer(model)
    encoder.normalizer = normalizers.BertNormalizer(
        lowercase=vocabulary.lowercase, strip_accents=vocabulary.strip_accents
    )
    encoder.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    _add_user_defined(encoder, pieces, types)
    return encoder


def build_unigram(vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    tokens, types = list(vocabulary.tokens), list(vocabulary.token_types)
    # A piece's id is its place, so the other tokens stay, under spellings that no word has. Their
    # scores go, since the lowest of all sets the cost of an unknown character.
    pieces = [
        (token, score) if kind in _TEXT_TYPES and token else (f" {i}", 0.0)
        for i, (token, score, kind) in enumerate(zip(tokens, vocabulary.scores, types, strict=True))
    ]
    encoder = tokenizers.Tokenizer(models.Unigram(pieces, vocabulary.unknown_id))
    if vocabulary.precompiled_charsmap:
        try:
            encoder.normalizer = normalizers.Precompiled(vocabulary.precompiled_charsmap)
        except Exception:  # The library has no narrower class.
            raise ModelError(
                "the tokenizer's character map is damaged; download or convert the model again"
            ) from None
    encoder.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(SPACE)]
    )
    _add_user_defined(encoder, tokens, types)
    return encoder


def _add_user_defined(encoder: tokenizers.Tokenizer, pieces: list[str], types: list[int]) -> None:
    added = int(TokenType.USER_DEFINED)
    encoder.add_tokens([piece for i, piece in enumerate(pieces) if types[i] == added and piece])
