"""Time any OpenAI-style server on loopback, as its users meet it: one JSON line.

    python -m benchmarks.http_bench PORT [--cases 128+256x32,2048+1x1] [--label NAME]

A case `I+OxC` is C clients, each streaming completions of O tokens after new random prompts of I,
one after another. The figure is output tokens a second over the whole run, prompts included; where
O is 1 it is prompt tokens a second. Decoding is greedy. A last letter changes the request:

    j    under a JSON schema
    s    sampled as Qwen recommends: temperature 0.7, top-k 20, top-p 0.8, presence penalty 1.5

Start every server with speculation off: random weights fall into loops that a drafter predicts.
"""

import argparse
import asyncio
import json
import random
import re
import time
import urllib.request

CASES = "2048+1x1,16384+1x1,128+256x1,128+256x8,128+256x32,128+256x128,1024+256x64,8192+128x16"
SCHEMA = {
    "type": "object",
    "properties": {"text": {"type": "string"}},
    "required": ["text"],
    "additionalProperties": False,
}
VARIANTS: dict[str, dict[str, object]] = {
    "": {"ignore_eos": True},
    "j": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    },
    "s": {
        "ignore_eos": True,
        "temperature": 0.7,
        "top_k": 20,
        "top_p": 0.8,
        "presence_penalty": 1.5,
    },
}
TIMEOUT_SECONDS = 120


def first_model(port: int) -> str:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/v1/models", timeout=TIMEOUT_SECONDS) as models:
        return str(json.load(models)["data"][0]["id"])


def request(port: int, model: str, prompt: list[int], max_tokens: int, variant: str = "") -> bytes:
    fields = {
        "model": model,
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    body = json.dumps(fields | VARIANTS[variant]).encode()
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


def completion_tokens(response: bytes) -> int:
    """The stream is not parsed, so that the client costs little."""
    counts = re.findall(rb'"completion_tokens": ?(\d+)', response[-1000:])
    if not (response.startswith(b"HTTP/1.1 200") and counts):
        raise RuntimeError(f"{response[9:12].decode()}: {response[-300:]!r}")
    return int(counts[-1])


async def complete(port: int, message: bytes) -> int:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(message)
        return completion_tokens(await asyncio.wait_for(reader.read(), TIMEOUT_SECONDS))
    finally:
        writer.close()


async def measure(port: int, model: str, case: str, rounds: int, token_ids: range) -> float:
    match = re.fullmatch(r"(\d+)\+(\d+)x(\d+)([js]?)", case)
    if not match:
        raise SystemExit(f"{case!r} is not a case, such as 128+256x32")
    prompt, reply, clients = map(int, match.groups()[:3])

    def message(max_tokens: int) -> bytes:
        return request(port, model, random.choices(token_ids, k=prompt), max_tokens, match[4])

    async def client(messages: list[bytes]) -> int:
        return sum([await complete(port, each) for each in messages])

    warm_up = [[message(min(reply, 8))] for _ in range(clients if prompt < 1024 else 1)]
    await asyncio.gather(*map(client, warm_up))
    work = [[message(reply) for _ in range(rounds)] for _ in range(clients)]
    began = time.perf_counter()
    tokens = sum(await asyncio.gather(*map(client, work)))
    return round(tokens * (prompt if reply == 1 else 1) / (time.perf_counter() - began), 1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("port", type=int)
    parser.add_argument("--label", default="")
    parser.add_argument("--cases", default=CASES)
    parser.add_argument("--rounds", type=int, default=2, help="requests from each client")
    parser.add_argument("--vocabulary", type=int, default=100_000, help="prompts use ids below it")
    args = parser.parse_args()

    model = first_model(args.port)
    token_ids = range(min(300, args.vocabulary // 2), args.vocabulary)
    row: dict[str, object] = {"server": args.label}
    for case in args.cases.split(","):
        try:
            row[case] = asyncio.run(measure(args.port, model, case, args.rounds, token_ids))
        except (RuntimeError, OSError) as error:
            row[case] = f"failed: {error!r:.300}"
    print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
