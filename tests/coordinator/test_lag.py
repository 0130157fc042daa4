"""What must hold while a dispatcher and a front end have yet to hear from each other."""

import asyncio
from unittest.mock import Mock

import numpy as np
import pytest

from ggufleet import OverloadedError, ServerError
from ggufleet.rpc.policy import Policy
from ggufleet.sampling import SHORTLIST
from ggufleet.v1.worker_pb2 import AttachResponse, Hello, Proposals, Start, Status
from ggufleet_coordinator.metrics import Metrics, ModelMetrics
from ggufleet_coordinator.processes.protocol import ROW, NewSequence
from ggufleet_coordinator.processes.relay import Owner, RelayLink, SequenceCopy
from ggufleet_coordinator.processes.remote_sequences import RemoteSequences
from ggufleet_coordinator.requests.context import RequestContext
from ggufleet_coordinator.requests.rates import LocalRates
from ggufleet_coordinator.settings import CoordinatorSettings
from ggufleet_coordinator.workers.cursor import Terms
from ggufleet_coordinator.workers.pools import Pool
from ggufleet_coordinator.workers.sequence import TokenSequence
from tests.coordinator.mock_worker import _record


def test_a_reply_keeps_to_its_arithmetic_before_its_first_token_is_reported():
    async def main():
        metrics = ModelMetrics(Metrics(), "mock")
        pool = Pool(Hello(model="mock"), metrics, CoordinatorSettings(("127.0.0.1:1",)))
        first, other, alike = links = [
            RelayLink(str(at), Hello(arithmetic=kind, context_length=64), Status(), 32, metrics)
            for at, kind in enumerate("aba")
        ]
        for link in links:
            pool.add(link)
        new = NewSequence(0, Start(max_length=9).SerializeToString(), [], range(0))
        copy = SequenceCopy(Owner(0, Mock(), Mock()), [1], new)
        pool.place(copy, [first])
        assert pool.hosts(copy) == [first, other, alike]
        row = Proposals(ids=[copy.seat_id], epochs=[0], positions=[1], records=_record(2, 2))
        first.handle_event(AttachResponse(proposals=row))
        assert pool.hosts(copy) == [first, alike]

    asyncio.run(main())


def test_rows_that_share_a_draw_keep_their_top_logprobs_and_precede_a_failure():
    class Recorded(TokenSequence):
        def __init__(self):
            super().__init__([1], [], Start(max_length=9))
            self.calls = []

        def accept(self, token, logprob, top_logprobs, now):
            self.calls.append((token, top_logprobs))

        def fail(self, error):
            self.calls.append(str(error))

    async def main():
        front_end, sequences = RemoteSequences(Mock()), [Recorded(), Recorded()]
        for id, sequence in enumerate(sequences):
            key = front_end.add(sequence, ModelMetrics(Metrics(), "mock"), None).key
            front_end.seat(key, Terms(id, 8, False, False), 9, False)
            shortlist = np.frombuffer(_record(5 + id, 5 + id), SHORTLIST)[0]
            row = np.array([(id, 0, 1, 0, 0, shortlist)], ROW)
            front_end.propose(row.tobytes(), {0: bytes([id])})
        front_end.fail(key, ServerError("broken"))
        await asyncio.sleep(0)
        assert [each.calls for each in sequences] == [[(5, b"\0")], [(6, b"\1"), "broken"]]

    asyncio.run(main())


def test_a_call_that_is_cancelled_before_its_refusal_arrives_gets_no_refund():
    class SlowRates(LocalRates):
        async def admit(self, *arguments):
            with pytest.raises(OverloadedError):
                await super().admit(*arguments)
            await asyncio.Future()

    async def main():
        rates = SlowRates()
        rates.spend("team", "tokens", 10, 1000)
        call = RequestContext("", "", "team", policy=Policy(tokens_per_minute=10), rates=rates)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(call.prepay(1000), 0.001)
        call.close()
        with pytest.raises(OverloadedError):
            await LocalRates.admit(rates, "team", "tokens", 10, 1)

    asyncio.run(main())
