"""Small models in each style of calling tools, with templates in the manner of the real ones."""

from dataclasses import dataclass
from functools import cache

from ggufleet_coordinator.text.template import ChatTemplate
from ggufleet_coordinator.tool_calls.reply_parser import TurnParser
from tests.coordinator.text.vocabularies import byte_level_file, parsed, tokenizer_of

LLAMA = """\
{{ bos_token }}
{%- if tools is not none %}
<|start_header_id|>system<|end_header_id|>
{% for tool in tools %}{{ tool | tojson(indent=4) }}{% endfor %}{{ date_string }}<|eot_id|>
{%- endif %}
{% for m in messages %}
<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>

{% if 'tool_calls' in m %}
{% if m.tool_calls | length != 1 %}{{ raise_exception('One call a turn') }}{% endif %}
{% set f = m.tool_calls[0].function %}
TAG{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
{%- else %}{{ m.content | tojson if m.role == 'tool' else m.content }}{% endif %}<|eot_id|>
{%- endfor %}
<|start_header_id|>assistant<|end_header_id|>{{ '\\n\\n' }}"""

HERMES = """\
{% if tools %}
<|im_start|>system
<tools>{% for tool in tools %}{{ tool | tojson }}{% endfor %}</tools>{{ date_string }}<|im_end|>
{% endif %}
{% for m in messages %}
<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}
{% if m.reasoning_content %}{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' }}\
{% endif %}
{{ '<tool_response>' + m.content + '</tool_response>' if m.role == 'tool' else m.content }}
{%- for call in m.tool_calls %}{{ '\\n' if m.content or not loop.first }}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
<|im_start|>assistant
{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}
{% if enable_thinking == 'opened' %}{{ '<think>\\n' }}{% endif %}"""

MISTRAL = """\
{{ bos_token }}
{%- if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{{ date_string }}[/AVAILABLE_TOOLS]{% endif %}
{% for m in messages %}
{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]
{%- elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id }}{{ m.content }}[/TOOL_RESULTS]
{%- else %}{{ m.content }}
{%- for call in m.tool_calls %}
{% if call.id | length != 9 or not call.id.isalnum() %}{{ raise_exception('Bad id') }}{% endif %}
THE_CALL
{%- endfor %}{{ eos_token }}
{%- endif %}
{% endfor %}"""
LISTED = (
    "{{ '[TOOL_CALLS][' if loop.first else ', ' }}{{ (call.function | tojson)[:-1] }}"
    ', "id": "{{ call.id }}"}{{ "]" if loop.last }}'
)
NAMED = "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}"

HEADERS = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|python_tag|>"]
CHATML = ["<|im_start|>", "<|im_end|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
BRACKETS = [
    *["[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"],
    *["[TOOL_CALLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"],
]
NEWER = [*BRACKETS, "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]

# The template, the control tokens and the user-defined tokens.
STYLES = {
    "llama": (LLAMA.replace("TAG", ""), HEADERS, []),
    "llama-tagged": (LLAMA.replace("TAG", "<|python_tag|>"), HEADERS, []),
    "qwen": (HERMES, CHATML, TAGS),
    "hermes-control": (HERMES, CHATML + TAGS, []),
    "hermes-spelled": (HERMES, CHATML, []),
    "mistral-list": (MISTRAL.replace("THE_CALL", LISTED), BRACKETS, []),
    "mistral-args": (MISTRAL.replace("THE_CALL", NAMED), NEWER, []),
    "mistral-id": (
        MISTRAL.replace("THE_CALL", NAMED.replace("[ARGS]", "[CALL_ID]{{ call.id }}[ARGS]")),
        NEWER,
        [],
    ),
}

SCHEMAS = {
    "weather": {
        "type": "object",
        "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"enum": [1, 7]}},
        "required": ["city"],
        "additionalProperties": False,
        "$defs": {"city": {"type": "string", "maxLength": 20}},
    },
    "weather.now": {},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Tells.", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
QUESTION = [{"role": "user", "content": "Rain?"}]


def assistant(*calls, **fields):
    made = [
        {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
        for id_, name, arguments in calls
    ]
    return {"role": "assistant", "content": "", "tool_calls": made} | fields


@dataclass
class Turn:
    reasoning: str
    content: str
    calls: list


class Model:
    def __init__(self, source, controls, user_defined=(), merges=(), tool_source=None):
        bos = 256 + len(merges)
        keys = {"template": source, "bos_token_id": bos, "eos_token_id": bos + 1}
        file = byte_level_file(merges, ["<s>", "</s>", *controls], user_defined, **keys)
        if tool_source:
            file.metadata["tokenizer.chat_template.tool_use"] = tool_source
        self.source = source
        self.tokenizer = tokenizer_of(file)
        self.template = ChatTemplate(self.tokenizer)
        self.style = self.template.markup.call_style

    def ids(self, text):
        return parsed(self.tokenizer, text)

    def parser(self, options=(), **keys):
        prompt = self.template.encode(QUESTION, options=dict(options))
        return TurnParser(self.template.markup, prompt, **{"tools": SCHEMAS} | keys)

    def read(self, reply, **keys):
        """The turn that some text or ids make, taken piece by piece."""
        parser = self.parser(**keys)
        reasoning = content = ""
        for token in self.ids(reply) if isinstance(reply, str) else reply:
            content += parser.push(token)
            reasoning += parser.take_reasoning()
        content += parser.flush()
        calls = [(call.name, call.arguments) for call in parser.calls]
        return Turn(reasoning + parser.take_reasoning(), content, calls)

    def written(self, message):
        """The ids of an assistant's turn as the template writes it, without the turn's end."""
        prompt = self.template.encode(QUESTION, TOOLS)
        whole = self.template.encode([*QUESTION, message], TOOLS)
        assert whole[: len(prompt)] == prompt
        reply = whole[len(prompt) :]
        return reply[: min(i for i, t in enumerate(reply) if t in self.tokenizer.end_of_turn_ids)]


@cache
def model(style):
    return Model(*STYLES[style])
