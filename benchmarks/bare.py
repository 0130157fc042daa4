"""Time a worker's engine with no gRPC and no coordinator, and print as `ggufleet bench` does.

    python -m benchmarks.bare MODEL.gguf [--cases tg1,tg128]

The engine samples and runs ahead to the end of each reply. Nothing is committed, so whatever
talking to a coordinator costs it is counted as the service's.
"""

import argparse
import gc
import threading
import time
from pathlib import Path

from benchmarks import workload
from benchmarks.contender import note
from ggufleet.errors import GgufleetError
from ggufleet.sampling import noise_key
from ggufleet.v1.worker_pb2 import AttachRequest, AttachResponse, Start
from ggufleet_cli.measure import Arrivals, parse_case
from ggufleet_worker.engine.engine import Engine
from ggufleet_worker.engine.startup import open_engine
from ggufleet_worker.settings import WorkerSettings


def decode(engine: Engine, prompts: list[list[int]], reply_tokens: int) -> list[Arrivals]:
    """Return when each prompt's tokens were proposed. Another thread runs the engine."""
    steps: list[tuple[float, AttachResponse]] = []
    left, done = len(prompts) * reply_tokens, threading.Event()

    def hear(response: AttachResponse) -> None:
        nonlocal left
        if response.HasField("failure"):
            raise GgufleetError(response.failure.message)
        steps.append((time.perf_counter(), response))
        left -= len(response.proposals.ids)
        if not left:
            done.set()

    starts = [
        Start(
            id=index,
            tokens=prompt,
            max_length=len(prompt) + reply_tokens,
            noise_key=noise_key(index),
            temperature=workload.TEMPERATURE,
            top_p=workload.TOP_P,
            run_ahead=reply_tokens,
        )
        for index, prompt in enumerate(prompts)
    ]
    stream = engine.attach(hear)
    engine.command(stream, AttachRequest(starts=starts))
    done.wait()
    engine.detach(stream)

    arrivals: list[list[tuple[float, int]]] = [[] for _ in prompts]
    for at, response in steps:
        for index in response.proposals.ids:
            arrivals[index].append((at, 1))
    return list(arrivals)


def drive(engine: Engine, args: argparse.Namespace) -> None:
    try:
        for case in map(parse_case, args.cases.split(",")):
            runs = workload.runs(case, args.repeats, len(engine.hello.vocabulary.tokens))
            results = [decode(engine, prompts, args.reply_tokens) for prompts in runs]
            rate = workload.median_rate(results, args.reply_tokens)
            print(f"{case.name:<12}{rate:>12,.1f}", flush=True)
    except GgufleetError as error:
        note(str(error))
    finally:
        engine.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--cases", default="tg1,tg128")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--reply-tokens", type=int, default=workload.REPLY_TOKENS)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    began = time.perf_counter()
    with open_engine(WorkerSettings(args.model, args.device, speculate="off")) as engine:
        gc.freeze()  # as a worker does
        seconds = time.perf_counter() - began
        print(f"{args.model.name} on {engine.hello.device}, ready in {seconds:.2f} s", flush=True)
        # A daemon, since it would wait for ever on an engine that has failed.
        threading.Thread(target=drive, args=[engine, args], daemon=True).start()
        engine.run()


if __name__ == "__main__":
    main()
