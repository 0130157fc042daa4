"""Measure what speculation gains on real text, and what it costs where drafts fail.

    python -m benchmarks.speculation [--parts speed,acceptance,loss] [--json FILE]

speed       one stream on each task, with `--speculate auto` against `off`
acceptance  lookup and the draft model, each made to draft in every step
loss        free chat on 1, 32 and 128 streams, with and without the draft model

Times are a client's, from the send to the whole reply. The exit status is 1 if any token or
log-probability differs from that of `off`, or if a bar is missed. Random weights will do for `loss`
alone, since they fall into loops that lookup predicts.
"""

import argparse
import asyncio
import inspect
import json
import re
import statistics
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import uvloop

from ggufleet import AsyncClient, Reply
from ggufleet.hub import DEFAULT_MODEL, resolve_model
from ggufleet.modelfile import vocabulary
from ggufleet_cli import flags, measure
from ggufleet_cli.logs import LogStyle
from ggufleet_cli.supervisor.local_fleet import LocalFleet
from ggufleet_worker.engine import commands, events
from ggufleet_worker.settings import WorkerSettings

LEAST_SPEED_UP = 2.0
MOST_LOSS = 0.03
TEMPERATURES = 0, 0.7

RENAMES: list[tuple[Callable[..., object], str, str]] = [
    (commands.check_rewind, "sequence", "current"),
    (commands._check_lengths, "length", "count"),
    (commands._adjustments, "repetition", "repeats"),
    (events.failure, "invalid", "refused"),
    (flags.flag, "variable", "environment"),
    (measure.parse_case, "number", "digits"),
    (measure.shared_window, "counts", "totals"),
    (vocabulary._list, "value", "found"),
    (vocabulary._token_id, "key", "field"),
    (vocabulary._token_types, "types", "kinds"),
]
QUESTIONS = [
    "Explain how a refrigerator keeps food cold.",
    "Write a short story about a lighthouse keeper who finds a letter.",
    "What should I think about before adopting a dog?",
    "Describe the causes of the French Revolution.",
    "How do vaccines train the immune system?",
    "Plan a weekend in Lisbon for two people who like walking.",
    "Why is the sky blue by day and red at sunset?",
    "Compare renting a home with buying one.",
    "Write an email that asks a landlord to repair the heating.",
    "What makes sourdough bread different from other bread?",
]


def rename_prompt(function: Callable[..., object], old: str, new: str) -> str:
    source = textwrap.dedent(inspect.getsource(function))
    return (
        f"```python\n{source}```\n\nRename the variable `{old}` to `{new}` in this function. "
        "Reply with the whole function, and change nothing else."
    )


@dataclass
class Run:
    seconds: float
    replies: list[Reply]
    rounds: int = 1
    """Of which `seconds` is the median."""

    def total(self, count: str) -> int:
        return sum(getattr(reply.finish, f"{count}_tokens") for reply in self.replies)

    def counts(self) -> dict[str, float]:
        tokens, drafted, accepted = map(self.total, ("completion", "drafted", "accepted"))
        return {
            "rounds": self.rounds,
            "tokens": tokens,
            "drafted": drafted,
            "acceptance": round(accepted / max(drafted, 1), 3),
            "tokens_a_step": round(tokens / (tokens - accepted), 2),
        }


@dataclass
class Session:
    """`addresses` has a fleet for each way to speculate."""

    addresses: dict[str, str]
    args: argparse.Namespace
    rows: list[dict[str, Any]] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    _first: dict[object, object] = field(default_factory=dict)

    def tasks(self) -> Iterator[tuple[str, list[str], dict[str, Any]]]:
        renames = [rename_prompt(*each) for each in RENAMES]
        for task, prompts, most in ("rename", renames, 400), ("chat", QUESTIONS, 128):
            for temperature in TEMPERATURES:
                options = {"temperature": temperature, "max_tokens": most}
                yield task, prompts[: self.args.prompts], options

    def speed(self) -> None:
        for task, prompts, options in self.tasks():
            off, auto = self.compare(["off", "auto"], prompts, 1, options)
            ratio = round(off.seconds / auto.seconds, 2)
            figures = {"off": _rate(off), "auto": _rate(auto), "ratio": ratio}
            if task == "rename":  # A reply that only copies the function is easier to draft.
                pairs = zip(auto.replies, RENAMES, strict=False)
                figures["renamed"] = sum(new in re.split(r"\W", r.text) for r, (*_, new) in pairs)
            self.report("speed", task, options, auto, **figures)
            if task == "rename" and not options["temperature"] and ratio < LEAST_SPEED_UP:
                self.faults.append(f"renaming is only {ratio} times as fast")

    def acceptance(self) -> None:
        for task, prompts, options in self.tasks():
            self.run("off", prompts, len(prompts), options)
            for mode in ("lookup", "draft"):
                run = self.run(mode, prompts, len(prompts), options)
                self.report("acceptance", task, options, run, drafter=mode)

    def loss(self) -> None:
        options = {"temperature": 0.7, "max_tokens": self.args.tokens, "ignore_eos": True}
        modes = [mode for mode in ("off", "auto", "auto+draft") if mode in self.addresses]
        for streams in self.args.streams:
            prompts = [QUESTIONS[i % len(QUESTIONS)] for i in range(streams)]
            off, *others = self.compare(modes, prompts, streams, options)
            for mode, run in zip(modes[1:], others, strict=True):
                loss = round(1 - off.seconds / run.seconds, 3)
                figures = {"mode": mode, "off": _rate(off), "on": _rate(run), "loss": loss}
                self.report("loss", f"{streams} streams", options, run, **figures)
                if loss > MOST_LOSS:
                    self.faults.append(f"{mode} loses {loss:.1%} on {streams} streams")

    def compare(
        self, modes: Sequence[str], prompts: list[str], streams: int, options: dict[str, Any]
    ) -> list[Run]:
        """The modes take turns, so that a drift of the machine's speed favours none."""
        for mode in modes:  # This caches the prompts, and makes the graphs of this batch size.
            self.run(mode, prompts, streams, options | {"max_tokens": 4})
        rounds: list[list[Run]] = []
        end = time.monotonic() + self.args.seconds
        while not rounds or time.monotonic() < end:
            rounds.append([self.run(mode, prompts, streams, options) for mode in modes])
        return [
            Run(statistics.median(run.seconds for run in runs), runs[-1].replies, len(runs))
            for runs in zip(*rounds, strict=True)
        ]

    def run(self, mode: str, prompts: list[str], streams: int, options: dict[str, Any]) -> Run:
        run = uvloop.run(_chat(self.addresses[mode], prompts, streams, options))
        output = [(reply.token_ids, reply.logprobs) for reply in run.replies]
        if self._first.setdefault((*prompts, *options.items()), output) != output:
            self.faults.append(f"{mode} changed a reply, with {options}")
        return run

    def report(self, part: str, task: str, options: dict[str, Any], run: Run, **more: Any) -> None:
        row = {"part": part, "task": task, "temperature": options["temperature"], **more}
        self.rows.append(row := row | run.counts())
        print("  ".join(f"{name} {value}" for name, value in row.items()), flush=True)


def _rate(run: Run) -> int:
    return round(run.total("completion") / run.seconds)


async def _chat(address: str, prompts: list[str], streams: int, options: dict[str, Any]) -> Run:
    turns = asyncio.Semaphore(streams)

    async def ask(seed: int, prompt: str) -> Reply:
        async with turns:
            return await client.chat(prompt, seed=seed, logprobs=True, **options)

    async with AsyncClient(address) as client:
        await client.models()
        began = time.perf_counter()
        replies = await asyncio.gather(*(ask(*each) for each in enumerate(prompts)))
        return Run(time.perf_counter() - began, replies)


@contextmanager
def fleets(args: argparse.Namespace) -> Iterator[Session]:
    plain = WorkerSettings(
        resolve_model(args.model), args.device, port=0, context=1024, kv_tokens=args.kv_tokens
    )
    drafting = replace(plain, draft_model=resolve_model(args.draft_model))
    workers = {"off": replace(plain, speculate="off"), "auto": plain}
    if "acceptance" in args.parts:
        workers["lookup"] = replace(plain, speculate="lookup")
        workers["draft"] = replace(drafting, speculate="draft")
    if "loss" in args.parts:
        workers["auto+draft"] = drafting
    if args.parts == ["acceptance"]:
        del workers["auto"]
    with ExitStack() as stack:
        started = {
            mode: stack.enter_context(LocalFleet([worker], LogStyle(), port=0))
            for mode, worker in workers.items()
        }
        yield Session({mode: fleet.wait_ready().grpc for mode, fleet in started.items()}, args)


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = ["speed", "acceptance", "loss"]
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft-model", default=DEFAULT_MODEL)
    parser.add_argument("--parts", type=lambda text: text.split(","), default=parts)
    parser.add_argument(
        "--streams", type=lambda text: [*map(int, text.split(","))], default=[1, 32, 128]
    )
    parser.add_argument("--prompts", type=int, default=len(RENAMES), help="of each task")
    parser.add_argument("--tokens", type=int, default=128, help="in each reply of `loss`")
    parser.add_argument("--seconds", type=float, default=5, help="for which a case is repeated")
    parser.add_argument("--kv-tokens", type=int, default=24576)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args(arguments)
    if not set(args.parts) <= set(parts):
        parser.error(f"--parts takes {', '.join(parts)}")
    return args


def main() -> None:
    args = parse()
    with fleets(args) as session:
        for part in args.parts:
            getattr(session, part)()
    if args.json:
        args.json.write_text(json.dumps(session.rows, indent=2) + "\n")
    sys.exit("\n".join(session.faults) or None)


if __name__ == "__main__":
    main()
