"""Small models: a template, a vocabulary of bytes and markers, and ways to read their replies."""

import asyncio
import copy
import json
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from ggufleet.modelfile.vocabulary import read_vocabulary
from ggufleet_coordinator.grammar.constraint import Grammar
from ggufleet_coordinator.grammar.matcher import SPECIAL, build_matcher, build_tokenizer
from ggufleet_coordinator.text.template import ChatTemplate
from ggufleet_coordinator.text.tokenizer import Tokenizer
from ggufleet_coordinator.tool_calls.call_grammar import call_grammar
from ggufleet_coordinator.tool_calls.constraint import ChatConstraint
from ggufleet_coordinator.tool_calls.fixed_text import common_start
from ggufleet_coordinator.tool_calls.history import fit_history
from ggufleet_coordinator.tool_calls.markup import Markup
from ggufleet_coordinator.tool_calls.parameters import Parameters
from ggufleet_coordinator.tool_calls.parser_options import Mode, ParserOptions
from ggufleet_coordinator.tool_calls.reply_parser import ReplyParser
from tests.coordinator.text.vocabularies import byte_level_file, parsed, plain
from tests.coordinator.tool_calls.templates import TEMPLATES

SCHEMAS = {
    "weather": {
        "type": "object",
        "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"enum": [1, 7]}},
        "required": ["city"],
        "additionalProperties": False,
        "$defs": {"city": {"type": "string", "maxLength": 20}},
    },
    "weather.now": {"type": "object", "additionalProperties": False},
}
QUESTION = [{"role": "user", "content": "Rain?"}]


def tools_of(schemas):
    functions = [{"name": n, "description": "Tells.", "parameters": s} for n, s in schemas.items()]
    return [{"type": "function", "function": function} for function in functions]


TOOLS = tools_of(SCHEMAS)


def assistant(*calls, **fields):
    """An assistant's message with these calls, each a name and its arguments, or their JSON."""
    calls = [(n, json.loads(a) if isinstance(a, str) else a) for n, a in calls]
    made = [
        {"id": f"call0000{i}", "type": "function", "function": {"name": n, "arguments": a}}
        for i, (n, a) in enumerate(calls)
    ]
    return {"role": "assistant", "content": ""} | ({"tool_calls": made} if made else {}) | fields


@dataclass
class Turn:
    reasoning: str
    content: str
    calls: list


class Model:
    def __init__(self, source, controls, user_defined=(), tool_source=None, ends=()):
        keys = {"template": source, "bos_token_id": 256, "eos_token_id": 257}
        file = byte_level_file((), ["<s>", "</s>", *controls], user_defined, **keys)
        if tool_source:
            file.metadata["tokenizer.chat_template.tool_use"] = tool_source
        self.vocabulary = read_vocabulary(file)
        self.vocabulary.end_of_turn_ids.extend(258 + controls.index(end) for end in ends)
        self.source = source
        self.tokenizer = Tokenizer(self.vocabulary)
        self.template = ChatTemplate(self.tokenizer)
        self.markup = Markup(self.tokenizer, self.template)
        self.format = self.markup.call_format
        self._prompts = {}

    def ids(self, text):
        return parsed(self.tokenizer, text)

    def encode(self, messages, tools=(), options=()):
        return self.template.encode(fit_history(messages, tools, self.markup), tools, dict(options))

    def parser(self, options=(), prompt=None, tools=SCHEMAS, markup=None, **keys):
        """`options` are the template's. `keys` are ReplyParser's and ParserOptions'."""
        if prompt is None:
            key = tuple(dict(options).items())
            prompt = self._prompts.get(key) or self.encode(QUESTION, options=options)
            self._prompts[key] = prompt
        own = {name: keys.pop(name) for name in ("stops", "seed", "choice") if name in keys}
        parsing = ParserOptions({name: Parameters(tools[name]) for name in tools}, **keys)
        return ReplyParser(markup or self.markup, prompt, parsing, **own)

    def read(self, reply, cut=False, **keys):
        """The turn that some text or ids make. Unless it is `cut`, the model ends it."""
        ids = self.ids(reply) if isinstance(reply, str) else reply
        return read_with(self.parser(**keys), ids, cut)

    def read_pieces(self, pieces, cut=False, **keys):
        """Reads a reply from a vocabulary whose tokens are these pieces of bytes."""
        markup = copy.copy(self.markup)
        markup.token_bytes = markup.token_bytes_with_calls = markup.token_bytes + pieces
        parser = self.parser(markup=markup, **keys)
        ids = range(self.tokenizer.size, self.tokenizer.size + len(pieces))
        return read_with(parser, ids, cut), parser.stop

    def exchange(self, message, tools=TOOLS):
        """A prompt's ids, and those of `message` as the template writes it, less the turn's end."""
        chat = fit_history([*QUESTION, message], tools, self.markup)
        asked = self.template.layout(chat[:-1], tools).rpartition("Rain?")[2]
        whole = self.template.layout(chat, tools, add_generation_prompt=False).rpartition("Rain?")[
            2
        ]
        prompt = asked if whole.startswith(asked) else common_start(asked, whole)
        written = whole.removeprefix(prompt)
        opening, closing = self.markup.framing.reasoning or ("", "")
        if closing in written and opening not in whole and not self.markup.framing.message_start:
            prompt += opening  # Some templates leave it out of a past turn.
        reply = self.ids(written)
        ends = [i for i, token in enumerate(reply) if token in self.tokenizer.end_of_turn_ids]
        return self.ids(prompt), reply[: min(ends, default=None)]

    def constrained(self, mode, tools=SCHEMAS, format=None, budget=None, **keys):
        """A reply under the grammars of a mode. `format` is in Lark."""
        parser = self.parser(tools=tools, mode=mode, **keys)
        calls = None
        if tools and mode is not Mode.FREE:
            calls = self._grammar(call_grammar(self.markup, tools, parser.options))
        return Guided(
            parser, ChatConstraint(parser, calls, format and self._grammar(format), budget)
        )

    @cache  # noqa: B019
    def _grammar(self, lark):
        matcher = build_matcher(self._guide, lark)
        assert matcher.get_error() == ""
        allowed = set(range(self.tokenizer.size)) - self.tokenizer.end_of_turn_ids
        mask = sum(1 << token for token in allowed).to_bytes(
            -(-self.tokenizer.size // 32) * 4, "little"
        )
        return Grammar("tools", matcher, mask, _INLINE)

    @cached_property
    def _guide(self):
        tokenizer = self.tokenizer
        spellings = zip(tokenizer.token_bytes, self.vocabulary.tokens, strict=True)
        tokens = [data or SPECIAL + spelling.encode() for data, spelling in spellings]
        ends = sorted(tokenizer.end_of_turn_ids)
        return build_tokenizer(tokens, ends, lambda text: plain(tokenizer, text))


def read_with(parser, ids, cut=False):
    """Joins the pieces as a caller of a stream does, taking them after every token."""
    turn = Turn("", "", [])

    def take(content):
        turn.content += content
        turn.reasoning += parser.take_reasoning()
        for delta in parser.take_calls():
            assert bool(delta.id) == bool(delta.name) == (delta.index == len(turn.calls))
            if delta.name:
                turn.calls.append((delta.name, ""))
            name, arguments = turn.calls[delta.index]
            turn.calls[delta.index] = name, arguments + delta.arguments

    for token in ids:
        take(parser.push(token))
    if not cut:
        parser.end_turn()
    take(parser.flush())
    return turn


class _Inline:
    """An executor that does its work at once."""

    def submit(self, work):
        done = Future()
        done.set_result(work())
        return done


_INLINE = _Inline()


class Guided:
    """Drives a parser and its constraint as a Generation does."""

    def __init__(self, parser, constraint):
        self.parser, self.constraint = parser, constraint
        self._ends = parser.markup.tokenizer.end_of_turn_ids
        self._tried = [*self._ends, *b'{"< \n', parser.markup.tokenizer.size - 1]

    def accepts(self, ids):
        """Whether the masks allow these tokens, and then the end of the turn."""

        async def follow():
            for token in ids:
                if token not in await self._allowed():
                    return False
                self._push(token)
            return bool(self._ends.intersection(await self._allowed()))

        return asyncio.run(follow())

    def generate(self, choose, limit=2000):
        """The ids that `choose` picks from those allowed, or None if they do not end in time."""

        async def follow():
            ids = []
            while (token := choose(await self._allowed())) not in self._ends:
                ids.append(token)
                if self._push(token):
                    break
                if len(ids) == limit:
                    return None
            return ids

        return asyncio.run(follow())

    async def _allowed(self):
        mask = np.frombuffer(await self.constraint.next_mask(), np.uint8)
        allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()
        assert {token for token in self._tried if self.constraint.allows(token)} <= set(allowed)
        return allowed

    def _push(self, token):
        self.parser.push(token)
        return self.constraint.consume(token)


@cache
def model(name):
    return Model(*TEMPLATES[name])
