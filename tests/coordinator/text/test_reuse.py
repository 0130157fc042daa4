import random

import pytest

from ggufleet_coordinator.text.reuse import reuse_tokens
from ggufleet_coordinator.text.tokenizer import Tokenizer
from tests.coordinator.mock_worker import vocabulary
from tests.tiny import END_OF_TEXT, IM_END, IM_START, TOKENS

TOKENIZER = Tokenizer(vocabulary())
HELLO, HE, LL = (TOKENS.index(token) for token in ("hello", "he", "ll"))


@pytest.mark.parametrize(
    ("earlier", "prompt", "expected"),
    [
        ([], [HELLO], [HELLO]),
        ([HE, LL, *b"o", IM_END], [HELLO, IM_END, *b"x"], [HE, LL, *b"o", IM_END, *b"x"]),
        # The template trimmed the reply, or a stop string cut it.
        ([*b"hello "], [HELLO, IM_END], [*b"hello", IM_END]),
        # The texts part in the middle of a token.
        ([*b"x", *b"help"], [*b"x", HELLO], [*b"x", HELLO]),
        ([*b"hel"], [HELLO], [HELLO]),
        # The template rewrote an early message, so what follows is not in the cache anyway.
        ([*b"a", *b"hello"], [*b"b", HELLO], [*b"b", HELLO]),
        # Control tokens are neither their spelling, nor each other, nor nothing.
        ([*b"<|im_end|>"], [IM_END], [IM_END]),
        ([IM_END], [*b"<|im_end|>"], [*b"<|im_end|>"]),
        ([END_OF_TEXT, *b"he"], [IM_END, HE], [IM_END, HE]),
        ([*b"h", IM_START, *b"e"], [HE], [HE]),
        ([*b"he", TOKENIZER.size], [HE, *b"x"], [*b"hex"]),
    ],
)
def test_earlier_ids_are_used_as_far_as_they_spell_the_same(earlier, prompt, expected):
    assert reuse_tokens(earlier, prompt, TOKENIZER) == expected


def test_the_prompt_always_says_the_same():
    def spelled(ids):
        return [each for token in ids for each in TOKENIZER.token_bytes[token] or [-token]]

    rng = random.Random(0)
    alphabet = [*b"helo ", HE, LL, HELLO, IM_END]
    for _ in range(2000):
        earlier = rng.choices(alphabet, k=rng.randrange(12))
        text = "".join(TOKENS[token].replace("Ġ", " ") for token in earlier) + "<|im_start|>hello"
        prompt = TOKENIZER.encode(text, add_bos=False, parse_control=True)
        assert reuse_tokens(earlier, prompt, TOKENIZER) == [*earlier, IM_START, HELLO]
        earlier.insert(rng.randint(0, len(earlier)), rng.choice(alphabet))
        assert spelled(reuse_tokens(earlier, prompt, TOKENIZER)) == spelled(prompt)
