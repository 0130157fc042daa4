"""A worker that proposes scripted tokens over the real protocol, and holds its peer to it."""

import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import grpc
import numpy as np
from gguf import TokenType
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from ggufleet.proposals import join_proposals
from ggufleet.rpc.server import SERVER_OPTIONS, bind
from ggufleet.sampling import NO_TOKEN, SHORTLIST
from ggufleet.v1 import worker_pb2 as wire
from ggufleet.v1 import worker_pb2_grpc
from ggufleet.v1.vocabulary_pb2 import Vocabulary
from tests.tiny import CHATML, CONTROLS, END_OF_TEXT, IM_END, MERGES, TOKENS

CONTEXT = 8192
WRONG = ord("#")
"""Every wrong guess, and all that the worker proposes after one."""
LOGPROB = -0.25
CACHED_TOKENS = 1
DIE = object()
"""In a script: break the stream, and come back as another process."""
CUT = object()
"""In a script: break the stream, and no more."""
BEAT_SECONDS = 0.2

WORDS = ["xE", "Dy", "EN"]
X_E, D_Y, E_N = range(len(TOKENS), len(TOKENS) + len(WORDS))
VOCABULARY_SIZE = len(TOKENS) + len(WORDS)


def vocabulary(extra=(), **changes):
    tokens = [*TOKENS, *WORDS, *extra]
    fields = {
        "kind": "gpt2",
        "pre_tokenizer": "smollm",
        "tokens": tokens,
        "token_types": [TokenType.CONTROL if t in CONTROLS else TokenType.NORMAL for t in tokens],
        "merges": MERGES,
        "bos_id": END_OF_TEXT,
        "eos_id": IM_END,
        "end_of_turn_ids": [END_OF_TEXT, IM_END],
        "chat_template": CHATML,
    }
    return Vocabulary(**fields | changes)


@dataclass
class Sequence:
    start: wire.Start
    tokens: list[int]
    committed: int
    script: list
    """By position. Past its end the worker is silent."""
    wrong: set[int]
    """The positions that it guesses wrongly."""
    epoch: int = 0
    rewinds: list[int] = field(default_factory=list)
    masks: list[int] = field(default_factory=list)
    """Each as one number, in which bit t allows token t."""
    released: bool = False
    called: bool = False
    proceeding: bool = False

    def is_ready(self):
        if self.start.exclusive and not self.proceeding:
            return not self.called
        ahead = len(self.tokens) - self.committed
        if self.tokens[-4:] == [WRONG] * 4:  # enough to show that they are void
            return False
        if self.start.masked and len(self.masks) <= len(self.tokens) - len(self.start.tokens):
            return False
        return len(self.tokens) < min(self.start.max_length, len(self.script)) and (
            not ahead
            or (ahead <= self.start.run_ahead and self.tokens[-1] not in self.start.stop_ids)
        )


class MockWorker(worker_pb2_grpc.WorkerServiceServicer):
    def __init__(self, *, port=0, loading=False, **hello):
        fields = {
            "device": "a mock",
            "model": "mock",
            "fingerprint": "one file",
            "architecture": "llama",
            "context_length": CONTEXT,
            "max_sequences": 8,
            "vocabulary": vocabulary(),
            "instance": secrets.token_hex(),
        }
        self.hello = wire.Hello(**fields | hello)
        self.status = wire.Status(kv_tokens=CONTEXT)
        self.sequences = []
        """Every one that it was ever given."""
        self.breaches = []
        """Commands that broke the protocol."""
        self.command_messages = self.beats = self.dismissals = 0
        self.steps_per_event = 1
        self.scripts = []
        """For the next Starts, one each, ahead of what `say` has set."""
        self._told = []
        self.say()
        self._changed = threading.Condition()
        self._health = health.HealthServicer()
        self.set_loading(loading)
        self._server = grpc.server(ThreadPoolExecutor(8), options=SERVER_OPTIONS)
        worker_pb2_grpc.add_WorkerServiceServicer_to_server(self, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self.address = bind(self._server, "127.0.0.1", port)
        self.port = int(self.address.rpartition(":")[2])
        self._server.start()

    def say(self, *parts, wrong=(), after=None, run_ahead=None):
        """Script the reply to every later Start, from the position `after` or the Start's end.

        A part is bytes, a token each; a token id; a Failure; DIE; or a message to send as it is.
        `wrong` holds the places in the reply at which the worker's guess is not the right draw.
        `run_ahead` replaces the coordinator's.
        """
        self._script = [each for p in parts for each in (p if isinstance(p, bytes) else [p])]
        self._wrong, self._skip, self._run_ahead = wrong, after, run_ahead

    def go_on(self, sequence, *tokens):
        """Lengthen the script of a sequence that has begun."""
        with self._changed:
            sequence.script += tokens
            self._changed.notify_all()

    def tell(self, message):
        """Send a message, or DIE, whatever the sequences are doing."""
        with self._changed:
            self._told.append(message)
            self._changed.notify_all()

    def set_loading(self, loading):
        self._loading, statuses = loading, health_pb2.HealthCheckResponse
        self._health.set(
            "ggufleet.v1.WorkerService", statuses.NOT_SERVING if loading else statuses.SERVING
        )

    def finish(self):
        """Act as after SIGTERM, but never exit."""
        self.status.finishing = True
        self.set_loading(True)

    def stop(self):
        self._server.stop(0).wait()

    def Attach(self, requests, context):
        if self._loading and not self.status.finishing:
            context.abort(grpc.StatusCode.UNAVAILABLE, "it is loading")
        live = {}
        ended = threading.Event()

        def read():
            with suppress(grpc.RpcError):
                for request in requests:
                    with self._changed:
                        self._obey(request, live)
                        self._changed.notify_all()
            with self._changed:
                ended.set()
                self._changed.notify_all()

        threading.Thread(target=read, daemon=True).start()
        yield wire.AttachResponse(hello=self.hello)
        due = 0
        while True:
            if time.monotonic() >= due:
                yield wire.AttachResponse(status=self.status)
                self.beats += 1
                due = time.monotonic() + BEAT_SECONDS
            with self._changed:
                ready = self._changed.wait_for(
                    lambda: (
                        ended.is_set() or self._told or any(map(Sequence.is_ready, live.values()))
                    ),
                    BEAT_SECONDS,
                )
                if ended.is_set():
                    return
                events = self._step(live) if ready else []
                for _ in range(self.steps_per_event - 1):
                    if len(events) == 1:
                        first, *others = self._step(live)
                        events = [*join_proposals([*events, first]), *others]
            for message in events:
                if message is DIE:
                    self.hello.instance = secrets.token_hex()
                if message is DIE or message is CUT:
                    context.abort(grpc.StatusCode.UNAVAILABLE, "the script says so")
                yield message

    def _obey(self, request, live):
        self.command_messages += 1
        self.dismissals += request.dismiss
        for start in request.starts:
            if self._run_ahead is not None:
                start.run_ahead = self._run_ahead
            skip = self._skip or len(start.tokens)
            script, wrong = [None] * skip + self._script, {skip + place for place in self._wrong}
            if self.scripts:
                script = [None] * len(start.tokens) + self.scripts.pop(0)
            live[start.id] = Sequence(start, list(start.tokens), len(start.tokens), script, wrong)
            self.sequences.append(live[start.id])
        for rewind in request.rewinds:
            if sequence := live.get(rewind.id):
                uncommitted = sequence.committed <= rewind.position < len(sequence.tokens)
                if rewind.epoch <= sequence.epoch or not uncommitted:
                    self.breaches.append(rewind)
                sequence.tokens[rewind.position :] = [rewind.token]
                sequence.epoch, sequence.committed = rewind.epoch, rewind.position + 1
                sequence.rewinds.append(rewind.position - len(sequence.start.tokens))
        for id, length in zip(request.commit_ids, request.commit_lengths, strict=True):
            if sequence := live.get(id):
                guesses = sequence.tokens[sequence.committed : length]
                if not sequence.committed < length <= len(sequence.tokens) or WRONG in guesses:
                    self.breaches.append(request)
                sequence.committed = length
        for mask in request.masks:
            if sequence := live.get(mask.id):
                if mask.position != sequence.committed:
                    self.breaches.append(mask)
                sequence.masks.append(int.from_bytes(mask.words, "little"))
        for id in live.keys() & request.proceeds:
            live[id].proceeding = True
        for id in request.releases:
            if sequence := live.pop(id, None):
                sequence.released = True

    def _step(self, live):
        proposals, events, self._told = wire.Proposals(), self._told, []
        for id, sequence in list(live.items()):
            if not sequence.is_ready():
                continue
            if sequence.start.exclusive and not sequence.called:
                sequence.called = True
                events.append(wire.AttachResponse(turn=wire.Turn(id=id)))
                continue
            position = len(sequence.tokens)
            token = sequence.script[position]
            if not isinstance(token, int):
                del live[id]
                if isinstance(token, wire.Failure):
                    token = wire.AttachResponse(failure=token)
                    token.failure.id = id
                events.append(token)
                continue
            if WRONG in sequence.tokens[sequence.committed :]:
                token = WRONG
            guess = WRONG if position in sequence.wrong else token
            if position == len(sequence.start.tokens):
                proposals.cached_tokens[id] = CACHED_TOKENS
            sequence.tokens.append(guess)
            proposals.ids.append(id)
            proposals.epochs.append(sequence.epoch)
            proposals.positions.append(position)
            proposals.records += _record(token, guess)
        return [wire.AttachResponse(proposals=proposals), *events]


def _record(token, guess):
    """Candidates from which every draw is `token`."""
    record = np.zeros((), SHORTLIST)
    record["guess"], record["logprob"] = guess, LOGPROB
    record["token"] = token, guess, NO_TOKEN, NO_TOKEN
    record["logit"][1] = 0 if guess == token else -1e4
    return record.tobytes()
