"""Time the way from an HTTP client to the device and back, for servers on loopback, in turns.

    python -m benchmarks.round_trip PORT [PORT ...] [--rounds N]

A request is for one token after a prompt of one, on a new connection, and is timed until that
closes. The way is its time less one step, and a step is what each further token adds to a reply.
So nothing in a server is traced, and any OpenAI-style one will do. Start each with speculation off.

It prints a JSON line for each port, with medians in milliseconds.
"""

import argparse
import json
import random
import socket
import statistics
import time

from benchmarks.http_bench import TIMEOUT_SECONDS, completion_tokens, first_model, request

REQUESTS_PER_ROUND = 16
SHORT_REPLY, LONG_REPLY = 8, 40


class Server:
    def __init__(self, port: int) -> None:
        self._port, self._model = port, first_model(port)
        self._requests: list[float] = []
        self._steps: list[float] = []

    def run_round(self) -> None:
        """Its first request is not timed, since the server has been idle."""
        self._milliseconds(1)
        self._requests += [self._milliseconds(1) for _ in range(REQUESTS_PER_ROUND)]
        short, long = map(self._milliseconds, (SHORT_REPLY, LONG_REPLY))
        self._steps.append((long - short) / (LONG_REPLY - SHORT_REPLY))

    def figures(self) -> dict[str, float]:
        whole, step = map(statistics.median, (self._requests, self._steps))
        times = {"request_ms": whole, "step_ms": step, "way_ms": whole - step}
        return {"port": self._port} | {name: round(ms, 2) for name, ms in times.items()}

    def _milliseconds(self, tokens: int) -> float:
        """The socket blocks, since an event loop in the client would add to the way."""
        message = request(self._port, self._model, [random.randrange(100, 200)], tokens)
        began, response = time.perf_counter(), b""
        with socket.socket() as connection:
            connection.settimeout(TIMEOUT_SECONDS)
            connection.connect(("127.0.0.1", self._port))
            connection.sendall(message)
            while data := connection.recv(2**16):
                response += data
            ended = time.perf_counter()
        if (count := completion_tokens(response)) != tokens:
            raise SystemExit(f"port {self._port} gave {count} tokens of {tokens}")
        return 1000 * (ended - began)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ports", type=int, nargs="+", metavar="PORT")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    servers = list(map(Server, args.ports))
    for _ in range(args.rounds):
        for server in random.sample(servers, len(servers)):
            server.run_round()
    for server in servers:
        print(json.dumps(server.figures()))


if __name__ == "__main__":
    main()
