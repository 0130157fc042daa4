"""Measure what a step with an MTP block's drafts costs, as a client of one stream sees it.

    python -m benchmarks.synthetic qwen35-27b Q4_K_M mtp.gguf --mtp
    python -m benchmarks.drafting mtp.gguf [--loss tg1,tg32@8,tg128@8]

A step costs the same whether its drafts are right or wrong, so random weights can time it. They say
nothing of acceptance, and so nothing of speed-ups. Their drafts fail, so `--loss` also gives what
`--speculate auto` loses by having the block.

The exit status is 1 if a token or log-probability differs from that of `off`, or a bar is missed.
"""

import argparse
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import workload
from ggufleet import Client, Reply
from ggufleet_cli.logs import LogStyle
from ggufleet_cli.measure import STEPS, Case, measure, parse_case
from ggufleet_cli.supervisor.local_fleet import LocalFleet
from ggufleet_worker.settings import Speculate, WorkerSettings
from ggufleet_worker.speculation.models import MtpDrafts

MOST_STEP_RATIO = 1.3
MOST_LOSS = 0.03
_ONE_STREAM = parse_case("tg1")


def reply_to_each(address: str, repeats: int) -> list[Reply]:
    """Returns the replies to the same seeded prompts, whatever the fleet, less a short warm-up."""
    with Client(address) as client:
        runs = workload.runs(_ONE_STREAM, repeats, client.models()[0].vocabulary_size)
        return [
            client.generate(
                prompt,
                max_tokens=1 + STEPS if seed else 8,
                ignore_eos=True,
                temperature=workload.TEMPERATURE,
                top_p=workload.TOP_P,
                seed=seed,
                logprobs=True,
            )
            for seed, (prompt,) in enumerate(runs)
        ][1:]


def count_steps(reply: Reply) -> int:
    """After the first token. An accepted draft takes no step."""
    return reply.finish.completion_tokens - 1 - reply.finish.accepted_tokens


def step_seconds(replies: list[Reply]) -> float:
    return statistics.median(
        (each.finish.total_seconds - each.finish.first_token_seconds) / count_steps(each)
        for each in replies
    )


def compare_steps(plain: list[Reply], drafting: list[Reply]) -> Iterator[str]:
    """Prints the figures, and yields any faults."""
    drafts = sum(each.finish.drafted_tokens for each in drafting) / sum(map(count_steps, drafting))
    before, after = step_seconds(plain), step_seconds(drafting)
    print(
        f"a step: {before * 1e3:.2f} ms plain, {after * 1e3:.2f} ms with {drafts:.2f} drafts, "
        f"which is {after / before:.3f} times as long",
        flush=True,
    )
    if [(r.token_ids, r.logprobs) for r in plain] != [(r.token_ids, r.logprobs) for r in drafting]:
        yield "the drafts changed a reply"
    if drafts < 0.95 * MtpDrafts.fixed_length:
        yield f"the steps had fewer than {MtpDrafts.fixed_length} drafts"
    if after / before > MOST_STEP_RATIO:
        yield f"a step with drafts takes more than {MOST_STEP_RATIO} times as long"


def compare_rates(case: Case, before: float, after: float) -> Iterator[str]:
    """Prints the figures, and yields any fault."""
    loss = 1 - after / before
    print(f"{case.name}: {before:,} tokens/s off, {after:,} auto, a loss of {loss:.1%}", flush=True)
    if loss > MOST_LOSS:
        yield f"auto loses more than {MOST_LOSS:.0%} on {case.name}"


def fleet(args: argparse.Namespace, mode: Speculate, cases: list[Case]) -> LocalFleet:
    """A worker that is no larger than its cases need starts sooner."""
    streams = max(case.streams for case in cases)
    context = 3 * max(case.least_context for case in cases)  # The first stream gets a head start.
    worker = WorkerSettings(
        args.model,
        args.device,
        port=0,
        speculate=mode,
        context=context,
        max_sequences=2 * streams,  # This bounds the sampled rows too, those of drafts included.
        max_batch_tokens=512,
        kv_tokens=streams * context,
        state_slots=streams + 1,
    )
    return LocalFleet([worker], LogStyle(), port=0)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--loss", type=lambda text: [*map(parse_case, text.split(","))], default=[])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()

    cases = [_ONE_STREAM, *args.loss]
    # One at a time, since a GPU has no room for the recurrent state of two workers' 128 streams.
    with fleet(args, "off", cases) as off:
        address = off.wait_ready().grpc
        plain = reply_to_each(address, args.repeats)
        rates = [measure(address, case, args.repeats) for case in args.loss]
    with fleet(args, "mtp", [_ONE_STREAM]) as mtp:
        faults = [*compare_steps(plain, reply_to_each(mtp.wait_ready().grpc, args.repeats))]
    if args.loss:
        with fleet(args, "auto", cases) as auto:
            address = auto.wait_ready().grpc
            for case, before in zip(args.loss, rates, strict=True):
                faults += compare_rates(case, before, measure(address, case, args.repeats))
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
