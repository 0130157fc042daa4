"""Roles, past reasoning, reasoning effort, prefill and branch points, under small templates."""

import pytest

from ggufleet.errors import RequestError
from tests.coordinator.text.test_template import load, shown
from tests.coordinator.text.vocabularies import shared_length


def template_of(body, before="", after=""):
    return before + "{% for m in messages %}" + body + "{% endfor %}" + after


ANY_ROLE = template_of("{{ m.role }}:{{ m.content }};")
KNOWN = "m.role in ['user', 'assistant'] or (m.role == 'system' and loop.first)"
SKIPPING = template_of("{% if " + KNOWN + " %}{{ m.role }}:{{ m.content }};{% endif %}")
RAISING = SKIPPING.replace("{% endif %}", "{% else %}{{ raise_exception('Bad role') }}{% endif %}")
NO_SYSTEM = template_of("{% if m.role != 'system' %}{{ m.role }}:{{ m.content }};{% endif %}")
DEVELOPER = template_of(
    "{{ m.role | upper if m.role == 'developer' else m.role }}:{{ m.content }};"
)
# As Mistral's and Gemma's do, it insists that the user and the assistant speak in turn.
IN_TURN = (
    "{% for m in messages if m.role != 'tool' %}"
    "{{ raise_exception('No') if m.role != loop.cycle('user', 'assistant') or not m.content }}"
    "{% endfor %}" + ANY_ROLE
)
# As Qwen 3.5's does, it opens the reasoning in the prompt and drops it from earlier turns.
THINKING = template_of(
    "<|im_start|>{{ m.role }}\n"
    "{{ '<think>\\n</think>\\n' if m.role == 'assistant' and loop.last }}"
    "{{ m.content | trim }}<|im_end|>\n",
    "{{ bos_token }}",
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}",
)


def chat(*turns):
    return [dict(zip(("role", "content"), turn.split(":"), strict=True)) for turn in turns]


def prompt(source, messages, options=None, **keys):
    tokenizer, template = load(source)
    return shown(tokenizer, template.encode(messages, (), options or {}, **keys))


@pytest.mark.parametrize(
    ("source", "turns", "expected"),
    [
        (SKIPPING, "System:s human:u AI:a User:v", "system:s;user:u;assistant:a;user:v;"),
        (SKIPPING, "developer:d user:u", "system:d;user:u;"),
        (ANY_ROLE, "developer:d narrator:n system:s", "system:d;narrator:n;system:s;"),
        (DEVELOPER, "developer:d user:u", "DEVELOPER:d;user:u;"),
        (SKIPPING, "system:s developer:d user:u", "system:s\n\nd;user:u;"),
        (RAISING, "user:u assistant:a system:s user:v", "user:u;assistant:a;user:s\n\nv;"),
        (RAISING, "system:s user:u developer:d", "system:s;user:u\n\nd;"),
        (NO_SYSTEM, "system:s user:u", "user:s\n\nu;"),
        (IN_TURN, "system:s user:u", "user:s\n\nu;"),
        (IN_TURN, "user:u user:v", "user:u\n\nv;"),
        (IN_TURN, "assistant:a user:u", "user: ;assistant:a;user:u;"),
        (IN_TURN, "user:u assistant: user:v", "user:u;assistant: ;user:v;"),
        (IN_TURN, "user:u tool:t user:v", "user:u;tool:t;assistant: ;user:v;"),
        (ANY_ROLE, "assistant:a user:u user:v", "assistant:a;user:u;user:v;"),
    ],
)
def test_every_message_reaches_the_prompt(source, turns, expected):
    assert prompt(source, chat(*turns.split())) == expected


@pytest.mark.parametrize(
    ("source", "turns", "index"),
    [
        (SKIPPING, "user:user narrator:user", 1),
        (SKIPPING, "user:u assistant:a tool:t user:v", 2),
        ("{{ messages[-1].content }}", "user:u assistant:a user:v", 1),
        ("Say hello.", "user:hello", 0),
    ],
)
def test_a_message_that_would_vanish_is_refused_by_name(source, turns, index):
    messages = chat(*turns.split())
    with pytest.raises(RequestError, match=f"is '{messages[index]['role']}', .* leave") as refusal:
        prompt(source, messages)
    assert refusal.value.field == f"messages[{index}].role"


def test_a_template_s_own_refusal_of_a_role_is_passed_on():
    with pytest.raises(RequestError, match="refuses this chat: Bad role"):
        prompt(RAISING, chat("narrator:n"))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mistral-v7-tekken", "{<s>}[SYSTEM_PROMPT]s[/SYSTEM_PROMPT][INST]u[/INST]a{</s>}"),
        ("mistral-v7", "{<s>}[SYSTEM_PROMPT] s[/SYSTEM_PROMPT][INST] u[/INST] a{</s>}"),
        ("chatml", "{<|im_start|>}system\ns{<|im_end|>}\n{<|im_start|>}user\nu{<|im_end|>}\n"),
    ],
)
def test_a_template_that_is_only_a_known_name(name, expected):
    assert prompt(name, chat("system:s", "user:u", "assistant:a")).startswith(expected)


PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '(' + part['thinking'] + ')' if part.type == 'thinking' else part.text }}"
    "{% endfor %}{% endif %}"
)


@pytest.mark.parametrize(
    "body",
    [
        *(
            f"{{{{ '(' + m.{key} + ')' if m.{key} }}}}{{{{ m.content }}}}"
            for key in ("reasoning_content", "reasoning", "thinking", "thought")
        ),
        PARTS,
    ],
)
def test_past_reasoning_is_given_as_the_template_reads_it(body):
    messages = chat("user:u", "assistant:a")
    messages[1]["reasoning_content"] = "hmm"
    assert prompt(template_of(body), messages) == "u(hmm)a"


def test_a_template_that_insists_on_reasoning_is_given_an_empty_one():
    body = "{{ '(' + m.reasoning_content + ')' if m.role == 'assistant' }}{{ m.content }}"
    assert prompt(template_of(body), chat("user:u", "assistant:a")) == "u()a"


@pytest.mark.parametrize(
    "body",
    [
        "{{ call.function.arguments | tojson }}",
        "{{ call.function.arguments }}",
        "{{ '' + call.function.arguments if m.content is none }}",
        "{{ call.function.arguments | tojson if not m.content }}",
    ],
)
def test_a_call_s_arguments_are_given_in_the_form_that_shows_as_json(body):
    _, template = load(template_of("{% for call in m.tool_calls %}" + body + "{% endfor %}"))
    call = {"id": "a", "function": {"name": "f", "arguments": {"on": True}}}
    message = {"role": "assistant", "content": "Wait.", "tool_calls": [call]}
    assert template.layout([message]) == '{"on": true}'


def test_a_translator_s_languages_come_from_the_options():
    part = "m.content[0]"
    source = template_of(f"{{{{ {part}.source_lang_code }}}}:{{{{ {part}.text }}}}")
    assert prompt(source, chat("user:Hei"), {"source_lang_code": "no"}) == "no:Hei"
    with pytest.raises(RequestError, match=r"^template_options lacks source_lang_code"):
        prompt(source, chat("user:Hei"))


def test_a_template_that_loops_over_tools_is_given_a_list():
    source = "{% for tool in tools %}{% endfor %}" + ANY_ROLE
    assert prompt(source, chat("user:u")) == "user:u;"


def taking(variable, *levels):
    check = f"raise_exception('No') if {variable} and {variable} not in {list(levels)}"
    return f"{{{{ {check} }}}}{{{{ {variable} }}}}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (taking("reasoning_effort", "low", "medium", "xhigh"), "low low low medium xhigh xhigh"),
        (taking("reasoning_effort", "no_think", "low", "high"), "no_think low low high high high"),
        (taking("thinking_effort", "low", "high", "max"), "low low low high high max"),
        ("{{ reasoning_effort | default('medium') }}", "low low low medium high high"),
        ("{{ reasoning_effort }}", "none minimal low medium high xhigh"),
        ("{{ enable_thinking }}", "False True True True True True"),
        ("{{ 'on' if thinking else 'off' }}", "off on on on on on"),
    ],
)
def test_reasoning_effort_becomes_the_nearest_level_that_the_template_takes(source, expected):
    tokenizer, template = load(source)
    levels = ("none", "minimal", "low", "medium", "high", "xhigh")
    prompts = [template.encode(chat("user:"), (), {"reasoning_effort": x}) for x in levels]
    assert [tokenizer.decode(ids) for ids in prompts] == expected.split()


def test_the_caller_s_own_switch_outranks_the_effort():
    options = {"reasoning_effort": "high", "enable_thinking": False}
    assert prompt("{{ enable_thinking }}", chat("user:"), options) == "False"


@pytest.mark.parametrize("text", ["Dear", "Dear ", "", "u", "<|im_end|>"])
def test_a_prefill_ends_the_prompt_as_it_is_written(text):
    messages = chat("user:u", f"assistant:{text}")
    ending = "{<|im_end|>}\n{<|im_start|>}assistant\n<think>\n</think>\n" + text
    assert prompt(THINKING, messages, continue_final_message=True).endswith(ending)


@pytest.mark.parametrize(
    ("source", "turns", "message"),
    [
        (THINKING, "user:u", "must be the assistant's"),
        (template_of("{{ m.content[:40] }}"), "assistant:" + "a" * 50, "does not show the end"),
    ],
)
def test_a_prefill_that_cannot_be_made_is_refused(source, turns, message):
    with pytest.raises(RequestError, match=f"^continue_final_message .*{message}"):
        prompt(source, chat(turns), continue_final_message=True)


@pytest.mark.parametrize("source", [THINKING, ANY_ROLE + "assistant:?", "mistral-v7"])
@pytest.mark.parametrize("prefill", [[], ["assistant:Dear"]])
@pytest.mark.parametrize("add_bos", [False, True])
def test_branch_points_are_where_later_prompts_part_or_just_before(source, prefill, add_bos):
    _, template = load(source, add_bos_token=add_bos)
    messages = chat("system:hello the world", "user:one", "assistant:two", "user:three", *prefill)
    ids = template.encode(messages, continue_final_message=bool(prefill))
    other_chat = template.encode([messages[0], *chat("user:x")])
    next_turn = template.encode([*messages[:4], *chat("assistant:Dear you", "user:y")])
    points = template.branch_points(ids, messages, continue_final_message=bool(prefill))
    for point, later in zip(points, (other_chat, next_turn), strict=True):
        assert 0 <= shared_length(ids, later) - point <= 2


def test_a_chat_with_no_system_prompt_has_one_branch_point():
    tokenizer, template = load(THINKING)
    messages = chat("user:u", "assistant:a", "tool:t")
    ids = template.encode(messages)
    (point,) = template.branch_points(ids, messages)
    assert tokenizer.decode(ids[point:]) == "\n<think>\n"
