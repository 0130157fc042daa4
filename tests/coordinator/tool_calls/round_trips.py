"""The properties that hold for every template: it writes random calls, and we read them back."""

import json

import jsonschema

from ggufleet_coordinator.tool_calls.parser_options import Mode
from tests.coordinator.tool_calls.models import QUESTION, assistant, tools_of


def described(schema):
    return schema | {"description": "Some."}


_ENTRY = {
    "type": "object",
    "properties": {"at": {"type": "integer"}, "label": {"type": "string", "maxLength": 12}},
    "required": ["at", "label"],
    "additionalProperties": False,
}
_PROPERTIES = {
    "count": {"type": "integer", "minimum": -999, "maximum": 999},
    "entries": {"type": "array", "items": _ENTRY, "maxItems": 2},
    "flag": {"type": "boolean"},
    "note": {"type": "string", "maxLength": 40},
    "ratio": {"type": "number"},
    "unit": {"type": "string", "enum": ["7", "true", "a b"]},
}
SCHEMAS = {
    "files.edit-v2": {
        "type": "object",
        "properties": {key: described(schema) for key, schema in _PROPERTIES.items()},
        "required": ["note"],
        "additionalProperties": False,
    },
    "files": {"type": "object", "properties": {}, "additionalProperties": False},
}
TOOLS = tools_of(SCHEMAS)
_WORDS = [
    "a",
    "42",
    "null",
    "\u00e9",
    "\u65e5",
    "\U0001f999",
    " b",
    "<i>",
    "&",
    "{x",
    "}y",
    "[",
    "=",
]
HARD_WORDS = [*_WORDS, '"', "'", "\\n", "\n", "\n  c", ", ", ")"]


def random_calls(rng, most, words):
    def text():
        return "".join(rng.choices(words, k=rng.randrange(4)))

    def arguments():
        entries = [{"at": rng.randrange(9), "label": text()} for _ in range(rng.randrange(3))]
        values = {"count": rng.randrange(-999, 999), "entries": entries, "flag": rng.random() < 0.5}
        values |= {"note": text(), "ratio": rng.choice([0.25, -1.5, 3])}
        values["unit"] = rng.choice(_PROPERTIES["unit"]["enum"])
        return {key: v for key, v in values.items() if key == "note" or rng.random() < 0.6}

    return [
        ("files.edit-v2", arguments()) if place == 0 or rng.random() < 0.6 else ("files", {})
        for place in range(rng.randint(1, most))
    ]


def decoded(calls):
    """JSON text compares True with 1 as different, and Python's values do not."""
    return [(name, json.dumps(json.loads(text), sort_keys=True)) for name, text in calls]


def check_round_trip(model, rng, words=HARD_WORDS, most_calls=3):
    calls = random_calls(rng, most_calls if model.format.several else 1, words)
    expected = decoded((name, json.dumps(arguments)) for name, arguments in calls)
    message = assistant(*calls, reasoning_content="Let me think.")
    prompt, reply = model.exchange(message, TOOLS)
    spelled = b"".join(model.markup.token_bytes_with_calls[token] for token in reply)
    keys = {"prompt": prompt, "tools": SCHEMAS}
    for stream in (False, True):
        turn = model.read(reply, stream_arguments=stream, **keys)  # a token for each byte
        assert (turn.content, decoded(turn.calls)) == ("", expected), spelled
        assert turn.reasoning == ("Let me think." if b"Let me" in spelled else "")
        assert model.read_pieces([spelled], stream_arguments=stream, **keys)[0] == turn

    # What we emit goes back in, and the template shows the results.
    made = assistant(*((name, json.loads(text)) for name, text in turn.calls))
    results = [
        {"role": "tool", "tool_call_id": call["id"], "name": "files", "content": "RESULT"}
        for call in made["tool_calls"]
    ]
    later = model.tokenizer.decode(model.encode([*QUESTION, made, *results], TOOLS))
    assert later.count("RESULT") == len(calls)
    return spelled, turn, keys


def check_cut_at_every_byte(model, rng, words=HARD_WORDS):
    """A cut reply has whole calls alone or, streamed, the same calls as far as they go."""
    spelled, whole, keys = check_round_trip(model, rng, words)
    for length in range(len(spelled)):
        pieces = [spelled[:length]]
        calls = model.read_pieces(pieces, cut=True, **keys)[0].calls
        assert calls == whole.calls[: len(calls)]
        *before, last = model.read_pieces(pieces, cut=True, stream_arguments=True, **keys)[
            0
        ].calls or [None]
        assert before == whole.calls[: len(before)]
        assert last is None or last[0] == whole.calls[len(before)][0]


def check_grammar(model, rng, mode):
    """Whatever the masks allow is read as calls that fit their schemas. Returns how many."""
    tokenizer = model.tokenizer
    # Structure is favoured, or strings and free text would hardly ever end.
    favoured = {*b'<"\n],}', *range(256, tokenizer.size)}
    ends = tokenizer.end_of_turn_ids
    # Free text would not spell a marker by chance either.
    free = mode is Mode.STRICT and model.format.marker and not model.markup.framing.answer_openings
    script = model.ids(f"Hi <{model.format.marker}") if free else []
    keys = {"tools": SCHEMAS, "mode": mode, "stream_arguments": rng.random() < 0.5}
    guided = model.constrained(budget=5, **keys)

    def choose(allowed):
        if script and not guided.parser.thinking:
            assert script[0] in allowed
            return script.pop(0)
        structure = sorted(favoured.intersection(allowed) - ends)
        token = rng.choice(structure if structure and rng.random() < 0.6 else allowed)
        if token == guided.parser.call_ends_reasoning_id:  # The call is open already.
            script.clear()
        return token

    ids = guided.generate(choose)
    if ids is None:
        return 0
    turn = model.read(ids, **keys)
    shown = b"".join(model.markup.token_bytes_with_calls[token] for token in ids)
    if mode is Mode.REQUIRED:
        assert (turn.content, bool(turn.calls)) == ("", True), shown
    for name, arguments in turn.calls:
        assert jsonschema.Draft202012Validator(SCHEMAS[name]).is_valid(json.loads(arguments)), shown
    return len(turn.calls)
