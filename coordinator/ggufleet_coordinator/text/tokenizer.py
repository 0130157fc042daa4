"""Text to token ids and back."""

import codecs
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from gguf import TokenType

from ggufleet.errors import RequestError
from ggufleet.modelfile.vocabulary import UNIGRAM, WORDPIECE, check_supported
from ggufleet.v1.vocabulary_pb2 import Vocabulary
from ggufleet_coordinator.text.bpe import build_encoder, token_bytes
from ggufleet_coordinator.text.encoder_tokenizers import build_unigram, build_wordpiece

_BUILDERS = {WORDPIECE: build_wordpiece, UNIGRAM: build_unigram}
_TEXTS_AT_ONCE = 1024

_LEAD = "\x02"
"""This character takes the space that SentencePiece prefixes, and merges with nothing after it."""


class Tokenizer:
    """A model's tokenizer. Threads may share one, and it encodes with the GIL released."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        check_supported(vocabulary.kind, vocabulary.pre_tokenizer)
        self.vocabulary = vocabulary
        self.size = len(vocabulary.tokens)
        self.end_of_turn_ids = frozenset(vocabulary.end_of_turn_ids)
        self.token_bytes = token_bytes(vocabulary)
        control = (TokenType.CONTROL, TokenType.UNKNOWN)
        self.control_ids = {
            vocabulary.tokens[i]: i
            for i, kind in enumerate(vocabulary.token_types)
            if kind in control and vocabulary.tokens[i]
        }
        self.control_pattern = re.compile(f"({_longest_of(sorted(self.control_ids))})")
        self._space_absorbing_ids = frozenset(vocabulary.space_absorbing_ids)
        self._encoder = _BUILDERS.get(vocabulary.kind, build_encoder)(vocabulary)
        self._byte_ids = {data[0]: i for i, data in enumerate(self.token_bytes) if len(data) == 1}
        self._lead = _LEAD if vocabulary.add_space_prefix else ""
        self._lead_length = len(self.encode(self._lead, add_bos=False, parse_control=False))

    def encode(self, text: str, *, add_bos: bool, parse_control: bool) -> list[int]:
        """The ids of a text.

        `add_bos` puts BOS first if the model wants one and the text does not begin with it.
        `parse_control` reads the spelling of a control token as that token, not as text.
        """
        check_unicode(text)
        parts = self.control_pattern.split(text) if parse_control else [text]
        return self.encode_parts(parts, add_bos=add_bos)

    def encode_continuation(self, text: str) -> list[int]:
        """Returns ids that spell `text` byte for byte, as a reply under a grammar has it."""
        ids = self.encode(self._lead + text, add_bos=False, parse_control=False)
        ids, data = ids[self._lead_length :], text.encode()
        if b"".join(self.token_bytes[token] for token in ids) == data:
            return ids
        # The tokenizer has normalized the text.
        return [self._byte_ids[byte] for byte in data if byte in self._byte_ids]

    def encode_parts(self, parts: Sequence[str], *, add_bos: bool) -> list[int]:
        """Encodes alternating plain text and control tokens. The first and last parts are text."""
        controls = [self.control_ids[spelling] for spelling in parts[1::2]]
        texts = [parts[0]] + [
            text.lstrip() if control in self._space_absorbing_ids else text
            for control, text in zip(controls, parts[2::2], strict=True)
        ]
        encoded = self.encode_plain(texts)
        ids = next(encoded)
        for control, plain in zip(controls, encoded, strict=True):
            ids.append(control)
            ids += plain
        if add_bos and self.vocabulary.add_bos and ids[:1] != [self.vocabulary.bos_id]:
            ids.insert(0, self.vocabulary.bos_id)
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """The text of some ids, without control tokens or an unfinished last character.

        Bytes that can never form a character become U+FFFD.
        """
        pieces = []
        for token in ids:
            if not 0 <= token < self.size:
                raise RequestError(f"token id {token} is not between 0 and {self.size - 1}")
            pieces.append(self.token_bytes[token])
        text, _ = codecs.utf_8_decode(b"".join(pieces), "replace", False)
        return text.removeprefix(" ") if self.vocabulary.add_space_prefix else text

    def marker_ids(self, markers: Iterable[str]) -> dict[str, int]:
        """The ids of those markers that are one token each, control or not."""
        found = {
            marker: self.control_ids.get(marker, self._encoder.token_to_id(marker))
            for marker in markers
        }
        return {marker: token for marker, token in found.items() if token is not None}

    def encode_plain(self, texts: list[str]) -> Iterator[list[int]]:
        """The ids of each text, with no control token. The texts must be valid Unicode."""
        # Only the batch form releases the GIL. It takes the GIL again to wrap the results,
        # so a long list is encoded in slices.
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            batch = texts[start : start + _TEXTS_AT_ONCE]
            for encoding in self._encoder.encode_batch_fast(batch, add_special_tokens=False):
                yield encoding.ids


def check_unicode(text: str) -> None:
    """Refuses lone surrogates, which a Python string can hold and UTF-8 cannot."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"the text is not valid Unicode at character {error.start}: send it as UTF-8"
        ) from None


def _longest_of(words: list[str]) -> str:
    """A pattern for the longest of some sorted words.

    It is shaped as a trie, because `re` would try thousands of alternatives one by one.
    """
    if not words:
        return "(?!)"
    stem = words[0]
    while not words[-1].startswith(stem):
        stem = stem[:-1]
    tails = [word[len(stem) :] for word in words]
    branches = [
        _longest_of(list(group))
        for first, group in itertools.groupby(tails, key=lambda tail: tail[:1])
        if first
    ]
    if not branches:
        return re.escape(stem)
    return f"{re.escape(stem)}(?:{'|'.join(branches)}){'' if tails[0] else '?'}"
