"""The release's coordinator refuses the vocabularies that only today's workers announce."""

from ggufleet.modelfile.vocabulary import read_vocabulary
from tests.coordinator.text.vocabularies import byte_level_file

BUILD_EACH = """
import sys
from ggufleet.errors import ModelError
from ggufleet.v1.vocabulary_pb2 import Vocabulary
from ggufleet_coordinator.text.tokenizer import Tokenizer

for line in sys.stdin:
    try:
        Tokenizer(Vocabulary.FromString(bytes.fromhex(line)))
        print("taken")
    except ModelError as error:
        print(error)
"""


def test_a_newer_tokenizer_is_refused_by_name_and_an_older_one_still_taken(release):
    newer = [{"model": "gemma4"}, *({"pre": name} for name in ("qwen35", "deepseek-v3"))]
    older = {"pre": "qwen2", "normalizer.nfc": True, "suppress_tokens": [1]}
    messages = [read_vocabulary(byte_level_file(**keys)) for keys in [*newer, older]]
    lines = "\n".join(message.SerializeToString().hex() for message in messages)
    *refusals, last = release.python("-c", BUILD_EACH, input=lines).splitlines()
    for name, refusal in zip(("gemma4", "qwen35", "deepseek-v3"), refusals, strict=True):
        assert f"'{name}' is not supported" in refusal
    assert last == "taken"
