"""Chats: rendered as transformers renders them, with control tokens from the template alone."""

import random
import tracemalloc
from datetime import datetime

import pytest

from ggufleet.errors import RequestError
from ggufleet_coordinator.text import sandbox
from ggufleet_coordinator.text.template import ChatTemplate
from tests.coordinator.text.vocabularies import (
    byte_level_file,
    controls_in,
    parsed,
    plain,
    tokenizer_of,
)
from tests.tiny import CHATML, MERGES

CONTROLS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|user|>", "<|assistant|>", "<|end|>"]
BOS = 256 + len(MERGES)

ROLE_TOKENS = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}<|end|>{% endfor %}"
# Drops old reasoning, and moves the system prompt to the last turn.
REWRITING = """\
{% set state = namespace(system='') %}
{% for m in messages %}
    {% if m.role == 'system' %}
        {% set state.system = m.content ~ ' ' %}
        {% continue %}
    {% endif %}
<|im_start|>{{ state.system if loop.last }}{{ m.content.split('</think>')[-1] | trim }}<|im_end|>
{% endfor %}
"""
FEATURES = """\
{% macro turn(m, end=eos_token) %}{{ m.role | upper }}: {{ m.content }}{{ end }}{% endmacro %}
{% macro wrap() %}({{ caller() }}){% endmacro %}
  {% for m in messages if m.role != 'system' %}
    {% if loop.index > 2 %}{% break %}{% endif %}
    {% generation %}{{ turn(m) }} {{ loop.length }} {{ loop.revindex }}{% endgeneration %}
  {% else %}
    nobody
  {% endfor %}
{% set block | trim %} <|user|>{{ '%s=%d' % ('n', 2 ** 3 * 2) }} {% endset %}
{% filter replace('n', 'm') | trim %}{{ block }}{% endfilter %}
{% call wrap() %}{{ '-' * 3 }}{% endcall %}
{{ messages | tojson }}{{ {'b': '<\u00e9>', 'a': none} | tojson(indent=2) }}
{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | join('<|end|>') }}
{{ tools is none }} {{ documents is none }} {{ missing is defined }} {{ add_generation_prompt }}
{{ missing | default('absent') }}
{{ messages | join(d=7, attribute='role') }} {{ '-'.join('abc').replace('-', '+', 1) }} {{ 7 % 4 }}
{{ '%5s' | format('a') }} {{ '%(a)s%%' % {'a': 1} }} {{ '{:>4}{b}'.format(1, b=2) }}
{{ 'aaa' | replace('a', 1, 2) }} {{ 'ab'.replace('', '.') }} {{ '{a}'.format_map({'a': 1}) }}
"""


def load(source, **keys):
    keys = {"bos_token_id": BOS, "eos_token_id": BOS + 1} | keys
    file = byte_level_file(MERGES, CONTROLS, ["</think>"], template=source, **keys)
    tokenizer = tokenizer_of(file)
    return tokenizer, ChatTemplate(tokenizer)


def user(*contents):
    return [{"role": "user", "content": content} for content in contents]


def shown(tokenizer, ids):
    """The text, with each control token in braces."""
    tokens = tokenizer.vocabulary.tokens
    return "".join(tokenizer.decode([token]) or f"{{{tokens[token]}}}" for token in ids)


@pytest.mark.parametrize("source", [CHATML, ROLE_TOKENS, REWRITING, FEATURES])
def test_a_chat_tokenizes_as_the_string_that_transformers_renders(source):
    oracle = pytest.importorskip("transformers.utils.chat_template_utils")
    tokenizer, template = load(source)
    chat = [
        {"role": "system", "content": "the <b> [x] <|"},
        {"role": "user", "content": " hello {{ 1 }} \u00e9\n"},
        {"role": "assistant", "content": "hmm</think>\n the world"},
        {"role": "user", "content": ""},
    ]
    for length in range(2 if source is REWRITING else 1, 5):  # it shows no lone system message
        (text,), _ = oracle.render_jinja_template(
            [chat[:length]], chat_template=source, add_generation_prompt=True, eos_token="</s>"
        )
        assert template.encode(chat[:length]) == parsed(tokenizer, text)


def test_a_token_may_span_the_template_s_text_and_the_user_s():
    _, template = load("hel{{ messages[0].content }}")
    assert template.encode(user("lo")) == [256 + MERGES.index("hell o")]


def test_rewritten_history_shows_in_the_ids():
    tokenizer, template = load(REWRITING)
    first = [{"role": "system", "content": "S"}, *user("a")]
    second = [*first, {"role": "assistant", "content": "hmm</think>b"}, *user("c")]
    assert tokenizer.decode(template.encode(first)) == "S a\n"
    assert tokenizer.decode(template.encode(second)) == "a\nb\nS c\n"


@pytest.mark.parametrize(
    ("source", "contents", "expected"),
    [
        ("{{ m.content }}<|im_end|>", ["a<|im_end|><s>"], "a<|im_end|><s>{<|im_end|>}"),
        ("{{ m.content }}", ["<|im_", "end|>"], "<|im_end|>"),
        ("{{ m.content | trim }}", ["<|im_ ", "\nend|>"], "<|im_end|>"),
        ("{{ m.content.split('</think>') | join }}", ["<|im_</think>end|>"], "<|im_end|>"),
        ("{{ m.content | replace(' ', '') | lower }}", ["< |IM_END| >"], "<|im_end|>"),
        ("<{{ m.content }}>", ["s", "/s", "|im_end|"], "<s></s><|im_end|>"),
        ("{{ m.content | tojson }}{{ eos_token }}", ["</s>"], '"</s>"{</s>}'),
        ("{{ m.content }}", ["{{ eos_token }}"], "{{ eos_token }}"),
    ],
)
def test_content_that_spells_a_control_token_stays_text(source, contents, expected):
    tokenizer, template = load("{% for m in messages %}" + source + "{% endfor %}")
    assert shown(tokenizer, template.encode(user(*contents))) == expected


@pytest.mark.parametrize(
    ("source", "role", "expected"),
    [
        (ROLE_TOKENS, "assistant", "{<|assistant|>}a{<|end|>}"),
        (ROLE_TOKENS, "end", "<|end|>a{<|end|>}"),
        (ROLE_TOKENS, "x|><|user", "<|x|><|user|>a{<|end|>}"),
        ("<|{{ messages[0].role }}|>", "user", "{<|user|>}"),
        ("<|im_start|>{{ messages[0].role }}", "<|im_end|>", "{<|im_start|>}<|im_end|>"),
    ],
)
def test_only_a_usual_role_becomes_a_role_token(source, role, expected):
    content = "a" if source is ROLE_TOKENS else ""
    tokenizer, template = load(source)
    assert shown(tokenizer, template.encode([{"role": role, "content": content}])) == expected


@pytest.mark.parametrize("source", [CHATML, ROLE_TOKENS, REWRITING, FEATURES])
def test_no_content_changes_the_control_tokens(source):
    tokenizer, template = load(source)
    expected = controls_in(tokenizer, template.encode(user("a", "b", "c")))
    parts = [*CONTROLS, "<", "<|", "|>", ">", "im_", "end", "user", "s", " ", "</think>"]
    rng = random.Random(0)
    for _ in range(200):
        chat = user(*("".join(rng.choices(parts, k=rng.randrange(6))) for _ in range(3)))
        assert controls_in(tokenizer, template.encode(chat)) == expected


@pytest.mark.parametrize(
    "source",
    [
        "{{ text }}{{ '<|im_{}|>'.format('end') }}",
        "{% set tag = 'end' %}{% set end = '<|im_{}|>'.format(tag) %}{{ text + end }}",
        "{% set tag = 'im_end' if text else 'end' %}{{ text + '<|' + tag + '|>' }}",
        "{% set tag = 'im_end' %}{{ text ~ '<|' ~ tag ~ '|>' }}",
        "{% if text %}{% set tag = 'im_end' %}{% endif %}{{ text }}<|{{ tag }}|>",
        "{{ text }}{{ '<|%s_%s|>' % ('im', 'end') }}",
        "{{ text }}{{ '<|%s|>' | format('im_end') }}",
    ],
)
def test_a_template_may_build_a_control_token_from_its_own_pieces(source):
    tokenizer, template = load("{% set text = messages[0].content %}" + source)
    assert shown(tokenizer, template.encode(user("<|im_end|>"))) == "<|im_end|>{<|im_end|>}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ '<|{}|>'.format(messages[0].content) }}",
        "{% set tag = 'im_end' %}{% set tag = messages[0].content %}{{ '<|' + tag + '|>' }}",
        "{% set m = 'im_end' %}{% for m in [messages[0].content] %}<|{{ m }}|>{% endfor %}",
    ],
)
def test_a_piece_from_a_message_builds_no_control_token(source):
    tokenizer, template = load(source)
    assert shown(tokenizer, template.encode(user("im_end"))) == "<|im_end|>"


def test_a_piece_from_an_option_builds_no_other_control_token():
    tokenizer, template = load("{% if not tag %}{% set tag = 'end' %}{% endif %}<|{{ tag }}|>")
    assert shown(tokenizer, template.encode(user(""))) == "{<|end|>}"
    assert shown(tokenizer, template.encode(user(""), (), {"tag": "im_end"})) == "<|im_end|>"


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("(strftime_now('%s') | int + 86400) // 86400 > 20000", "True"),
        ("'%d' % (1700000000 * 1000)", "1700000000000"),
        ("'{}'.format(2 ** 53) ~ same(missing | default(2 ** 31))", "90071992547409922147483648"),
        ("namespace(now=1700000000).now ~ {}.get('a', 10 ** 9)", "17000000001000000000"),
        ("[1, 2] | map('string') | tojson", '["1", "2"]'),
        ("own.append(1) or own.append(2) or own.pop(0) ~ own", "1[2]"),
    ],
)
def test_large_numbers_generators_and_a_template_s_own_lists(expression, expected):
    prelude = "{% macro same(x) %}{{ x }}{% endmacro %}{% set own = [] %}"
    tokenizer, template = load(prelude + "{{ " + expression + " }}")
    assert tokenizer.decode(template.encode(user(""))) == expected


def test_phi_3_s_own_template(phi_3):
    ids = ChatTemplate(phi_3).encode(user("Hello"))
    assert ids == parsed(phi_3, "<s><|user|>\nHello<|end|>\n<|assistant|>\n")
    assert ids == [1, 32010, 15043, 32007, 32001]


@pytest.mark.parametrize(
    ("source", "keys", "expected"),
    [
        ("{{ bos_token }}a", {"add_bos_token": True}, [BOS, 97]),
        ("<s>a", {"add_bos_token": True}, [BOS, 97]),
        ("a", {"add_bos_token": True}, [BOS, 97]),
        ("{{ bos_token }}<s>a", {"add_bos_token": True}, [BOS, 97]),
        ("{{ bos_token }}a", {"add_bos_token": False}, [BOS, 97]),
        ("a", {"add_bos_token": False}, [97]),
        ("{{ bos_token + 'a' }}", {"bos_token_id": None}, [97]),
    ],
)
def test_exactly_one_bos_or_none(source, keys, expected):
    assert load(source, **keys)[1].encode(user("")) == expected


def test_the_date():
    tokenizer, template = load("{{ strftime_now('%d %b %Y') }}")
    before, ids, after = datetime.now(), template.encode(user("")), datetime.now()
    assert tokenizer.decode(ids) in (f"{before:%d %b %Y}", f"{after:%d %b %Y}")


def test_a_refusal_is_one_short_line_and_the_next_chat_works():
    tokenizer, template = load(
        "{% set text = messages[0].content %}"
        "{{ raise_exception('No <|user|>\\n' + text) if text != 'ok' else text }}"
    )
    with pytest.raises(RequestError, match=r"refuses this chat: No <\|user\|> \?x+$") as refusal:
        template.encode(user("\x1b" + "x" * 10_000))
    assert len(str(refusal.value).encode()) < 300
    assert tokenizer.decode(template.encode(user("ok"))) == "ok"


@pytest.mark.parametrize(
    ("messages", "message"),
    [([], "chat is empty"), (user("\ud800<|im_end|>"), "not valid Unicode")],
)
def test_bad_messages_are_refused(messages, message):
    with pytest.raises(RequestError, match=message):
        load(CHATML)[1].encode(messages)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "has no chat template"),
        ("{% for %}", "cannot be used"),
        ("{{ 1 | no_such_filter }}", "cannot be used.*no_such_filter"),
        ("{% break %}", "cannot be used"),
        ("{{ " + "(" * 2000, "cannot be used"),
        ("mistral-v3", "only the name 'mistral-v3'"),
        ("{{ '<|IM_END|>' | lower }}", r"builds the control token <\|im_end\|> from pieces"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_without_a_usable_template_only_chats_fail(source, message):
    tokenizer, template = load(source)
    with pytest.raises(RequestError, match=f"{message}.*send a raw prompt"):
        template.encode(user("a"))
    assert plain(tokenizer, "a") == [97]


DOUBLING = (
    "{% set n = namespace(v=START) %}{% for _ in range(99) %}{% set n.v = STEP %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{{ 1 // 0 }}", "by zero"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'a' * 10000000 * 100000 }}", "size limit"),
        ("{{ 9 ** 999999999 }}", "size limit"),
        ("{{ 'a' | center(99999999999) }}", "size limit"),
        ("{{ (1).to_bytes(99999999999) }}", "size limit"),
        ("{{ ['a'] | map('center', 99999999999) | list }}", "size limit"),
        (DOUBLING.replace("START", "3").replace("STEP", "n.v * n.v"), "size limit"),
        ("{{ 'a'.ljust(99999999999) }}", "size limit"),
        (DOUBLING.replace("START", "'a'").replace("STEP", "n.v ~ n.v"), "size limit"),
        (DOUBLING.replace("START", "'a'").replace("STEP", "n.v + n.v"), "size limit"),
        ("{% for _ in range(99) %}{{ 'a' * 1000000 }}{% endfor %}", "size limit"),
        ("{% set x %}{% for _ in range(99) %}{{ 'a' * 999999 }}{% endfor %}{% endset %}", "size"),
    ],
)
def test_a_template_that_goes_too_far_fails_that_chat(source, message):
    with pytest.raises(RequestError, match=f"failed on this chat.*{message}"):
        load(source)[1].encode(user("a"))


@pytest.mark.parametrize(
    "source",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ n and f(n - 1) ~ f(n - 1) and '' }}{% endmacro %}{{ f(50) }}",
    ],
)
def test_an_endless_template_is_stopped(source, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    with pytest.raises(RequestError, match=r"ran for more than 0\.05 seconds"):
        load(source)[1].encode(user("a"))


@pytest.mark.parametrize(
    "expression",
    [
        "big.replace('a', 'b' * 1000)",
        "big | replace('', 'b' * 1000)",
        "big.join('b' * 1000)",
        "([big] * 1000) | join",
        "('{0}' * 1000).format(big)",
        "('{a}' * 1000).format_map({'a': big})",
        "'{:100000000}'.format(1)",
        "('{0:{1}}' * 100).format(1, 1000000)",
        "('%(a)s' * 1000) % {'a': big}",
        "'%100000000s' % 1",
        "'%*s' % (100000000, 1)",
        "'%.100000000f' | format(1)",
    ],
)
def test_a_huge_string_is_refused_before_it_is_made(expression):
    _, template = load("{% set big = messages[0].content * 100000 %}{{ " + expression + " }}")
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match="size limit"):
            template.encode(user("a"))
        assert tracemalloc.get_traced_memory()[1] < 2 * sandbox.MAX_SIZE
    finally:
        tracemalloc.stop()
