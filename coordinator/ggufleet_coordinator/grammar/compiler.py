"""Compiles formats for one vocabulary, off the event loop, and remembers the latest."""

from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import numpy as np

from ggufleet.errors import RequestError
from ggufleet.v1.inference_pb2 import Format
from ggufleet_coordinator.grammar.checker import Checker
from ggufleet_coordinator.grammar.constraint import Grammar
from ggufleet_coordinator.grammar.fair_thread import FairThread
from ggufleet_coordinator.grammar.matcher import SPECIAL, build_matcher, build_tokenizer
from ggufleet_coordinator.grammar.schema import Schema
from ggufleet_coordinator.grammar.source import lark_of
from ggufleet_coordinator.grammar.trial import GrammarError, Trial
from ggufleet_coordinator.text.tokenizer import Tokenizer

_REMEMBERED = 64
_MASK_THREADS = 4

_Source = Callable[[], tuple[str, Schema | None]]


class Compiler:
    """Compiles new grammars on one thread, where callers take turns. Known ones do not wait."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        spellings = tokenizer.vocabulary.tokens
        ends = tokenizer.end_of_turn_ids
        tokens = [
            data if data and id not in ends else SPECIAL + spellings[id].encode()
            for id, data in enumerate(tokenizer.token_bytes)
        ]
        # llguidance needs an end token. If the model has none, it gets one that is never sampled.
        tokens.append(SPECIAL + b"<end>")
        end_ids = sorted(ends) or [tokenizer.size]
        self._tokenizer = build_tokenizer(tokens, end_ids, tokenizer.encode_continuation)
        self._trial = Trial(tokens, end_ids)
        allowed = np.arange(-(-tokenizer.size // 32) * 32) < tokenizer.size
        allowed[list(ends)] = False
        self._reasoning_mask = np.packbits(allowed, bitorder="little").tobytes()
        self._compile_thread = FairThread("compile")
        self._checker = Checker()
        self._mask_threads = ThreadPoolExecutor(_MASK_THREADS, "mask")
        self._known = OrderedDict[bytes | str, Grammar | str]()
        """Each grammar or its refusal, with the most recently used last."""

    async def compile_format(self, format: Format, caller: str = "") -> Grammar:
        key, field = format.SerializeToString(), f"format.{format.WhichOneof('kind')}"
        if format.HasField("gbnf"):
            return await self._compile(key, field, lambda: (format.gbnf, None), caller, gbnf=True)
        return await self._compile(key, field, lambda: lark_of(format, field), caller)

    async def compile_calls(self, lark: str, caller: str = "") -> Grammar:
        """Compiles a grammar of tool calls, in which each schema is some `Schema.enforced`."""
        return await self._compile(lark, "tools", lambda: (lark, None), caller)

    async def check(self, schema: Schema, text: str, caller: str = "") -> None:
        """Raises SchemaViolationError if a finished text breaks what its grammar left open."""
        await self._checker.check(schema, text, caller)

    async def _compile(
        self, key: bytes | str, field: str, source: _Source, caller: str, gbnf: bool = False
    ) -> Grammar:
        def build() -> Grammar | str:
            # Requests that come together with one new format all queue before the first is done.
            return self._known.get(key) or self._build(*source(), field, gbnf)

        outcome = self._known.get(key)
        if outcome is None:
            outcome = await self._compile_thread.run(caller, build)
            if isinstance(outcome, Grammar) and outcome.schema:
                outcome = await self._checker.problem(outcome.schema, None, caller) or outcome
        self._known[key] = outcome
        self._known.move_to_end(key)
        if len(self._known) > _REMEMBERED:
            self._known.popitem(last=False)
        if isinstance(outcome, str):
            raise RequestError.about(field, f"cannot be used: {outcome}")
        return outcome

    def _build(self, source: str, schema: Schema | None, field: str, gbnf: bool) -> Grammar | str:
        try:
            lark = self._trial.check(source, gbnf=gbnf)
        except GrammarError as error:
            return str(error)
        matcher = build_matcher(self._tokenizer, lark)
        key = int.from_bytes(sha256(lark.encode()).digest()[:8])
        return Grammar(field, matcher, self._reasoning_mask, self._mask_threads, schema, key)
