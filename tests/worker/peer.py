"""The least that a coordinator must be, to drive a real worker over gRPC."""

import itertools
from collections import defaultdict, deque
from contextlib import suppress
from queue import SimpleQueue

import grpc
import numpy as np

from ggufleet.rpc.credentials import bearer
from ggufleet.rpc.server import CHANNEL_OPTIONS
from ggufleet.sampling import ALTERNATIVE, SHORTLIST
from ggufleet.v1.worker_pb2 import AttachRequest, Start
from ggufleet.v1.worker_pb2_grpc import WorkerServiceStub
from tests.tiny import TOKENS

SAMPLED = {"temperature": 0.9, "top_k": 40, "top_p": 0.95, "noise_key": 7}


def prompt(length, seed):
    """Tokens that trigger none of the faults in `faults`."""
    return np.random.default_rng(seed).integers(64, 256, length).tolist()


def guess_of(record):
    return int(shortlist_of(record)["guess"])


def shortlist_of(record):
    return np.frombuffer(record, SHORTLIST, 1)[0]


def alternatives_of(record):
    """A record, as Peer keeps it, is a SHORTLIST and then any alternatives."""
    return np.frombuffer(record[SHORTLIST.itemsize :], ALTERNATIVE)


def mask_of(tokens):
    allowed = np.isin(np.arange(-(-len(TOKENS) // 32) * 32), tokens)
    return np.packbits(allowed, bitorder="little").tobytes()


class Peer:
    def __init__(self, address, token=None, credentials=None, metadata=()):
        if credentials:
            self.channel = grpc.secure_channel(address, credentials, CHANNEL_OPTIONS)
        else:
            self.channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self._commands = SimpleQueue()
        stub = WorkerServiceStub(self.channel)
        metadata = *bearer(token), *metadata
        self.call = stub.Attach(iter(self._commands.get, None), timeout=280, metadata=metadata)
        try:
            self.hello = next(self.call).hello
        except grpc.RpcError:
            self.close()
            raise
        self.statuses = []
        self.turns = []
        self.rows = deque()  # (id, epoch, position, record), heard but not yet taken
        self.failures = {}
        self.pooled = {}
        self.cached = {}
        self.mask_digests = defaultdict(dict)  # by id and position
        self.scores = defaultdict(list)  # of (position, logprob, alternatives), by id
        self._ids = itertools.count(1)

    def send(self, **commands):
        self._commands.put(AttachRequest(**commands))

    def start(self, tokens, count, **options):
        """Begin a sequence of `count` more tokens, and return its id."""
        usual = {"id": next(self._ids), "max_length": len(tokens) + count, "run_ahead": 8}
        start = Start(tokens=tokens, **usual | SAMPLED | options)
        self.send(starts=[start])
        return start.id

    def listen(self):
        event = next(self.call)
        if event.HasField("status"):
            self.statuses.append(event.status)
        if event.HasField("turn"):
            self.turns.append(event.turn.id)
        if event.HasField("failure"):
            self.failures[event.failure.id] = event.failure
        if event.HasField("pooled"):
            self.pooled[event.pooled.id] = event.pooled.values
        scores, rows = event.scores, event.proposals
        scored = itertools.zip_longest(scores.logprobs, scores.alternatives, fillvalue=b"")
        for position, score in enumerate(scored, scores.position):
            self.scores[scores.id].append((position, *score))
        records = [
            record.tobytes() + rows.alternatives.get(row, b"")
            for row, record in enumerate(np.frombuffer(rows.records, SHORTLIST))
        ]
        self.rows += zip(rows.ids, rows.epochs, rows.positions, records, strict=True)
        for row, digest in enumerate(rows.mask_digests):
            if digest:
                self.mask_digests[rows.ids[row]][rows.positions[row]] = digest
        assert self.cached.keys().isdisjoint(rows.cached_tokens)
        self.cached.update(rows.cached_tokens)

    def row(self):
        while not self.rows:
            self.listen()
        return self.rows.popleft()

    def until(self, condition):
        """Listen until the latest status, or anything else heard, meets `condition`."""
        while not (self.statuses and condition(self.statuses[-1])):
            self.listen()
        return self.statuses[-1]

    def hear_out(self):
        """Listen until the stream ends. Raises if it breaks."""
        with suppress(StopIteration):
            while True:
                self.listen()

    def failure(self, id):
        while id not in self.failures:
            self.listen()
        return self.failures[id]

    def sync(self):
        """Wait until every order so far is applied, and all that was sent before is heard."""
        self.failure(self.start([], 1))

    def generate(self, prompts, count, overrule=None, allow=None, **options):
        """Each prompt's `count` records.

        `overrule` maps positions to tokens to put there. `allow(position)` lists a mask's tokens.
        """

        def masks(id, position):
            if not allow or position == lengths[id] + count:
                return []
            return [{"id": id, "position": position, "words": mask_of(allow(position))}]

        options["masked"] = allow is not None
        lengths = {self.start(tokens, count, **options): len(tokens) for tokens in prompts}
        self.send(masks=[mask for each in lengths.items() for mask in masks(*each)])
        records, epochs = {id: [] for id in lengths}, defaultdict(int)
        while any(len(each) < count for each in records.values()):
            id, epoch, position, record = self.row()
            if id not in records or epoch != epochs[id]:
                continue
            assert position == lengths[id] + len(records[id])
            records[id].append(record)
            releases = [id] if len(records[id]) == count else []
            rest = {"masks": masks(id, position + 1), "releases": releases}
            if overrule and position in overrule:
                epochs[id] += 1
                rewind = {"id": id, "epoch": epochs[id], "position": position}
                self.send(rewinds=[rewind | {"token": overrule[position]}], **rest)
            else:
                self.send(commit_ids=[id], commit_lengths=[position + 1], **rest)
        self.last_cached = [self.cached[id] for id in records]
        self.last_scores = [self.scores[id] for id in records]
        return list(records.values())

    def finish_writing(self):
        self._commands.put(None)

    def close(self):
        self.channel.close()
        self.finish_writing()
