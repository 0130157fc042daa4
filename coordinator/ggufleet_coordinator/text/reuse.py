"""Keeps a conversation's token ids from turn to turn.

A model may write "hel" "lo" where the tokenizer would write "hello". The prefix cache compares
ids, so tokenizing a reply's text anew would lose the cache from that word on.
"""

from collections.abc import Sequence

from ggufleet_coordinator.text.tokenizer import Tokenizer


def reuse_tokens(earlier: Sequence[int], prompt: list[int], tokenizer: Tokenizer) -> list[int]:
    """Returns `prompt` with its start replaced by the ids of `earlier` that spell the same text.

    A token with no text, such as a control token, matches only itself.
    """
    spellings = tokenizer.token_bytes
    i = j = kept = replaced = 0
    old = new = b""  # the bytes that each side has spelled and the other has yet to match
    while True:
        if not old and not new:
            while i < len(earlier) and j < len(prompt) and earlier[i] == prompt[j]:
                i, j = i + 1, j + 1
            kept, replaced = i, j
        if not old:
            # The ids may be those of another file that had the model's name.
            old = spellings[earlier[i]] if i < len(earlier) and earlier[i] < tokenizer.size else b""
            i += 1
        if not new:
            new = spellings[prompt[j]] if j < len(prompt) else b""
            j += 1
        shared = min(len(old), len(new))
        if not shared or old[:shared] != new[:shared]:
            return [*earlier[:kept], *prompt[replaced:]]
        old, new = old[shared:], new[shared:]
