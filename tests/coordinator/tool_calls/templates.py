"""Small chat templates, one for each kind of call format, in the manner of the real ones."""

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


def chatml(calls, think="think", opened=False, shows_tools=True):
    """A ChatML template whose assistant writes `calls`, given `m.tool_calls`."""
    return (
        "{% macro bare(v) %}{{ v if v is string else v | tojson }}{% endmacro %}"
        + "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}"
        * shows_tools
        + "{% for m in messages %}<|im_start|>{{ m.role }}:"
        + f"{{% if m.reasoning_content %}}<{think}>{{{{ m.reasoning_content }}}}</{think}>"
        + "{% endif %}"
        + "{{ m.content }}{% if m.tool_calls %}"
        + calls.replace("\n", "{{ '\\n' }}")
        + "{% endif %}<|im_end|>{% endfor %}"
        + "{% if add_generation_prompt %}<|im_start|>assistant:"
        + f"<{think}>" * opened
        + "{% endif %}"
    )


def each_call(text, separator=""):
    return (
        "{% for call in m.tool_calls %}{% set f = call.function %}"
        f"{text}{{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}"
    )


def each_argument(text, separator=""):
    return (
        "{% for k, v in f.arguments.items() %}"
        f"{text}{{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}"
    )


# Qwen 3.5 and Qwen3-Coder, whose templates write a boolean as Python does.
XML = each_call(
    "<tool_call>\n<function={{ f.name }}>\n"
    + each_argument("<parameter={{ k }}>\n{{ v if v is boolean else bare(v) }}\n</parameter>\n")
    + "</function>\n</tool_call>",
    "\n",
)
# GLM
KEY_VALUE = each_call(
    "<tool_call>{{ f.name }}"
    + each_argument("<arg_key>{{ k }}</arg_key><arg_value>{{ bare(v) }}</arg_value>")
    + "</tool_call>"
)
# DeepSeek V3.2: each tag holds a control token, and says whether its value is a string.
TYPED = (
    "\n\n<|M|calls>\n"
    + each_call(
        '<|M|invoke name="{{ f.name }}">\n'
        + each_argument(
            '<|M|value name="{{ k }}" string="{{ (v is string) | lower }}">'
            "{{ bare(v) }}</|M|value>\n"
        )
        + "</|M|invoke>\n"
    )
    + "</|M|calls>"
)
# MiniCPM, which writes lists and objects as Python does.
CDATA = each_call(
    '<function name="{{ f.name }}">'
    + each_argument(
        '<param name="{{ k }}">'
        "{{ '<![CDATA[' + v + ']]>' if v is string and '<' in v else v }}</param>"
    )
    + "</function>"
)
# Kimi K2, whose template shows a call's id in place of its name.
SECTION = (
    "<|calls_begin|>"
    + each_call("<|call_id|>{{ call.id }}<|json|>{{ f.arguments | tojson }}<|done|>")
    + "<|calls_end|>"
)
# DeepSeek R1
FENCED = (
    "<|calls_begin|>"
    + each_call("<|call_id|>{{ f.name }}\n```json\n{{ f.arguments | tojson }}\n```<|done|>", "\n")
    + "<|calls_end|>"
)
SECTION_TOKENS = ["<|calls_begin|>", "<|call_id|>", "<|json|>", "<|done|>", "<|calls_end|>"]
# Cohere and Nemotron
JSON_LIST = (
    "<ACTIONS>["
    + each_call(
        '{"n": "{{ loop.index0 }}", "tool": "{{ f.name }}", "input": {{ f.arguments | tojson }}}',
        ", ",
    )
    + "]</ACTIONS>"
)
# LFM 2.5
PYTHONIC = (
    "<|calls_begin|>["
    + each_call("{{ f.name }}(" + each_argument("{{ k }}={{ '%r' % (v,) }}", ", ") + ")", ", ")
    + "]<|calls_end|>"
)

GEMMA = """\
{%- macro literal(v) -%}
{%- if v is string %}<|"|>{{ v }}<|"|>
{%- elif v is mapping %}{{ '{' }}
{%- for k in v %}{{ k }}:{{ literal(v[k]) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}
{%- elif v is iterable %}[{% for x in v %}{{ literal(x) }}{{ ',' if not loop.last }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}
{%- endmacro -%}
{{ tools | tojson if tools }}
{%- for m in messages %}<|turn>{{ m.role }}:
{%- if m.reasoning_content %}<|channel>thought{{ '\\n' + m.reasoning_content }}<channel|>{% endif %}
{{- m.content }}
{%- for call in m.tool_calls -%}
<|tool_call>call:{{ call.function.name }}{{ literal(call.function.arguments) }}<tool_call|>
{%- endfor %}{{ '<|tool_response>' if m.tool_calls else '<turn|>' }}
{%- endfor %}
{%- if add_generation_prompt %}<|turn>assistant:{% endif %}"""
GEMMA_TOKENS = [
    *["<|turn>", "<turn|>", "<|channel>", "<channel|>", '<|"|>'],
    *["<|tool_call>", "<tool_call|>", "<|tool_response>"],
]

HARMONY = """\
{%- if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}
{%- for m in messages %}
{%- if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>
{%- else %}
{%- if m.reasoning_content -%}
<|start|>assistant<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|>
{%- endif %}
{%- if m.tool_calls %}{% set f = m.tool_calls[0].function %}
{%- if m.content %}<|start|>assistant<|channel|>commentary<|message|>{{ m.content }}<|end|>
{%- endif -%}
<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>
{{- f.arguments | tojson }}<|call|>
{%- else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|return|>{% endif %}
{%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""
HARMONY_TOKENS = [
    *["<|start|>", "<|end|>", "<|message|>", "<|channel|>"],
    *["<|constrain|>", "<|call|>", "<|return|>"],
]

# As Granite 3's do, it asks for a list of calls and renders none.
GRANITE = """\
{% if tools %}<|im_start|>system
{{ 'Write <|tool_call|> followed by a JSON list. ' + tools | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

HEADERS = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|python_tag|>"]
CHATML = ["<|im_start|>", "<|im_end|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
BRACKETS = [
    *["[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"],
    *["[TOOL_CALLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"],
]
NEWER = [*BRACKETS, "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]

# The template, the control tokens and the user-defined tokens.
RELEASED = {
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
TEMPLATES = RELEASED | {
    "xml": (chatml(XML, opened=True), CHATML, TAGS),
    "key-value": (
        chatml(KEY_VALUE),
        [*CHATML, "<arg_key>", "</arg_value>"],
        [*TAGS, "<arg_value>"],
    ),
    "typed": (chatml(TYPED), [*CHATML, "|M|"], TAGS),
    "cdata": (chatml(CDATA, think="ns:think"), [*CHATML, "<ns:think>", "</ns:think>"], []),
    "section": (chatml(SECTION), CHATML + SECTION_TOKENS, []),
    "fenced": (chatml(FENCED, shows_tools=False), CHATML + SECTION_TOKENS, TAGS),
    "json-list": (chatml(JSON_LIST), CHATML, []),
    "pythonic": (chatml(PYTHONIC), CHATML + SECTION_TOKENS, []),
    "gemma": (GEMMA, GEMMA_TOKENS, []),
    "granite-3.1": (GRANITE, [*CHATML, "<|tool_call|>"], []),
    "granite-3.3": ("{{ available_tools }}" + GRANITE, [*CHATML, "<|tool_call|>"], []),
    "harmony": (HARMONY, HARMONY_TOKENS, []),
}
