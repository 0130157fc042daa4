"""Vocabularies for the text tests: small ones written here, and real ones from their makers."""

import base64
import importlib.metadata
import random
from pathlib import Path

import pytest
from gguf import TokenType

from ggufleet.modelfile import ModelFile
from ggufleet.modelfile.vocabulary import read_vocabulary
from ggufleet_coordinator.text.tokenizer import Tokenizer
from tests.tiny import TOKENS

BYTES = TOKENS[:256]  # a byte's id is its value


def model_file(architecture="llama", template=None, **keys):
    """A file of metadata alone. `keys` go under tokenizer.ggml, and None leaves one out."""
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    metadata |= {"general.architecture": architecture, "tokenizer.chat_template": template}
    present = {key: value for key, value in metadata.items() if value is not None}
    return ModelFile(Path("test.gguf"), "test", present, {})


def byte_level_file(merges=(), controls=(), user_defined=(), **keys):
    """The bytes, then what the merges make, then the controls, then the user-defined tokens."""
    normal = BYTES + [merge.replace(" ", "") for merge in merges]
    usual = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": [*normal, *controls, *user_defined],
        "token_type": [1] * len(normal) + [3] * len(controls) + [4] * len(user_defined),
        "merges": list(merges),
    }
    return model_file(**usual | keys)


def tokenizer_of(file):
    return Tokenizer(read_vocabulary(file))


def plain(tokenizer, text):
    return tokenizer.encode(text, add_bos=False, parse_control=False)


def parsed(tokenizer, text):
    return tokenizer.encode(text, add_bos=False, parse_control=True)


def spellings(tokenizer, ids):
    return [tokenizer.vocabulary.tokens[token] for token in ids]


def controls_in(tokenizer, ids):
    types = tokenizer.vocabulary.token_types
    return spellings(tokenizer, [token for token in ids if types[token] == TokenType.CONTROL])


def shared_length(ids, others):
    pairs = enumerate(zip(ids, others, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(ids), len(others)))


def read_ranks(package, path):
    """A tiktoken file from a package, which is never imported: the bytes of each token, by id."""
    try:
        text = Path(importlib.metadata.distribution(package).locate_file(path)).read_text()
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"{package} holds this vocabulary: pip install --no-deps {package}")
    return [base64.b64decode(line.split()[0]) for line in text.splitlines()]


def ranked_file(ranks, controls, **keys):
    """What a converter makes of tiktoken's ranks: every way to cut a token in two is a merge."""
    tokens = ["".join(BYTES[byte] for byte in token) for token in ranks]
    ids = {token: i for i, token in enumerate(tokens)}
    merges = []
    for token in tokens:
        cuts = [(token[:cut], token[cut:]) for cut in range(1, len(token))]
        known = sorted((ids[a], ids[b], f"{a} {b}") for a, b in cuts if a in ids and b in ids)
        merges += [merge for _, _, merge in known]
    types = [1] * len(tokens) + [3] * len(controls)
    return model_file(
        model="gpt2", tokens=tokens + controls, token_type=types, merges=merges, **keys
    )


FRAGMENTS = [
    *["the", "Hello", "WORLD", "camelCase", "don't", "WE'LL", "'s", "x"],
    *[" ", " ", "  ", "     ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000"],
    *["1", "23", "4567", "\u0663", "\u00bd", ".", "...", "?!", "//", "$", "+=", "<", "|>", "_"],
    *["Vi\u1ec7t", "e\u0301", "\u00c9t\u00e9", "\u65e5\u672c\u8a9e", "\u043c\u0438\u0440"],
    *["\u0939\u093f\u0902\u0926\u0940", "\U0001f999", "\U0001f469\u200d\U0001f4bb"],
]


def random_texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randrange(1, 14))) for _ in range(count)]
