"""A tiny real model that looks up the weather, and answers once it has the result.

Its layers add nothing, so each token follows from the one before it alone. The template ends the
prompt with a space after a tool's result and with a line break otherwise, which picks the chain.
"""

from itertools import pairwise

import numpy as np
from gguf import TokenType

from tests.tiny import CONTROLS, IM_END, TOKENS, write_tiny_model

ANSWER = "It is wet."
THOUGHT = "Look it up."
_CALL = '\n{"name": "weather", "arguments": {"city": "Oslo"}}\n'
_WORDS = ["<think>", THOUGHT, "</think>", "<tool_call>", _CALL, "</tool_call>", ANSWER]
_WIDTH = 64

TEMPLATE = """\
{% if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}{% endfor %}<|im_end|>
{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{{ ' ' if messages[-1].role == 'tool' else '' }}{% endif %}"""


def write_forecaster(path):
    tokens = TOKENS + _WORDS
    *calling, answer = range(len(TOKENS), len(tokens))
    steps = [*pairwise([ord("\n"), *calling, IM_END]), *pairwise([ord(" "), answer, IM_END])]
    embeddings, output = np.zeros((2, len(tokens), _WIDTH))
    embeddings[:, -1] = 1
    for column, (token, following) in enumerate(steps):
        embeddings[token] = np.eye(_WIDTH)[column]
        output[following, column] = 8
    # A grammar may spell the call in other tokens. These weights then bring the call to its end.
    output[[*b'"}', tokens.index("</tool_call>")], -1] = 4, 6, 8
    tensors = {
        "token_embd.weight": embeddings,
        "output.weight": output,
        "output_norm.weight": np.ones(_WIDTH),
        "blk.0.attn_output.weight": np.zeros((_WIDTH, _WIDTH)),
        "blk.0.ffn_down.weight": np.zeros((_WIDTH, _WIDTH)),
    }
    types = [TokenType.CONTROL if token in CONTROLS else TokenType.NORMAL for token in TOKENS]
    metadata = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": list(map(int, types + [TokenType.USER_DEFINED] * len(_WORDS))),
        "tokenizer.chat_template": TEMPLATE,
    }
    shape = {"width": _WIDTH, "ffn": _WIDTH, "layers": 1, "padding_rows": len(_WORDS)}
    return write_tiny_model(path, context=4096, metadata=metadata, tensors=tensors, **shape)
