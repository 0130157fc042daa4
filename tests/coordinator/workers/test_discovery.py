"""Workers that a name leads to, and the credentials that they are dialled with."""

import json

import pytest

from ggufleet.v1.worker_pb2 import Status
from tests.certificates import write_identity
from tests.cli.command import ggufleet
from tests.coordinator.processes import eventually
from tests.tiny import IM_END

NAME = "workers.test"
RESOLVER = """
import pathlib, socket
def getaddrinfo(host, port, *arguments, system=socket.getaddrinfo, **more):
    if host != {name!r}:
        return system(host, port, *arguments, **more)
    with open({lookups!r}, "a") as lookups:
        lookups.write(".")
    if not (addresses := pathlib.Path({hosts!r}).read_text().split()):
        raise socket.gaierror(socket.EAI_AGAIN, "no answer")
    return [each for address in addresses for each in system(address, port, *arguments, **more)]
socket.getaddrinfo = getaddrinfo
"""


class Dns:
    """Answers for one name, in a coordinator that is given `prelude`."""

    def __init__(self, folder, name=NAME):
        self._hosts, self._lookups = folder / "hosts", folder / "lookups"
        self._lookups.touch()
        self.prelude = RESOLVER.format(
            name=name, hosts=str(self._hosts), lookups=str(self._lookups)
        )
        self.answer()

    def answer(self, *addresses):
        draft = self._hosts.with_suffix(".new")
        draft.write_text(" ".join(addresses))
        draft.replace(self._hosts)

    def await_lookups(self):
        count = self._lookups.stat().st_size
        eventually(lambda: self._lookups.stat().st_size > count + 3)


def status(coordinator, *flags):
    return json.loads(ggufleet("status", coordinator.address, "--json", *flags)[0])


def test_workers_join_and_leave_with_dns(launch, tmp_path):
    dns, old, new = Dns(tmp_path), launch.mock(), launch.mock()
    port = launch.relay(old.address).port
    launch.relay(new.address, host="127.0.0.2", port=port)
    coordinator = launch.coordinator(
        worker_dns=(f"{NAME}:{port}",), dns_seconds=0.02, prelude=dns.prelude
    )
    client = coordinator.client
    assert client.models() == []

    def await_attached(count):
        eventually(lambda: coordinator.metric("workers", state="attached") == count)

    dns.answer("127.0.0.1")
    await_attached(1)
    old.say(b"a")
    stream = client.stream_generate("x")
    eventually(lambda: old.sequences)
    dns.answer("127.0.0.1", "127.0.0.2")
    await_attached(2)

    dns.answer()
    dns.await_lookups()
    assert len(client.models()[0].devices) == 2
    assert coordinator.log().count("cannot look up") == 2  # at the start, and now

    dns.answer("127.0.0.2")
    dns.await_lookups()
    assert [worker["health"] for worker in status(coordinator)] == ["leaving", "serving"]
    new.say(b"new", IM_END)
    assert [client.generate("x").text for _ in range(3)] == ["new"] * 3
    old.sequences[0].script += [ord("b"), IM_END]
    assert stream.result().text == "ab"
    eventually(lambda: coordinator.metric("workers") == 1)
    assert coordinator.metric("failovers_total") == 0

    dns.answer("127.0.0.1", "127.0.0.2")
    await_attached(2)


@pytest.fixture(scope="module")
def guarded(module_launch, tiny_model, tmp_path_factory):
    """A worker that wants a token and a certificate, the right settings for it, and wrong files."""
    folder = tmp_path_factory.mktemp("credentials")
    own, other = write_identity(folder / "own"), write_identity(folder / "other")
    token, wrong = folder / "token", folder / "wrong"
    token.write_text("right-secret")
    wrong.write_text("wrong-secret")
    tls = {"tls_ca": own.ca, "tls_cert": own.cert, "tls_key": own.key}
    worker = module_launch.worker(tiny_model, worker_token_file=token, **tls)
    right = {"worker_token_file": token} | {f"worker_{name}": path for name, path in tls.items()}
    return worker, right, {"token": wrong, "ca": other.ca}


def test_a_certificate_is_for_the_name_that_was_looked_up(launch, guarded, tmp_path):
    worker, right, _ = guarded
    port = launch.relay(worker.address, host="127.0.0.2").port  # which no certificate names
    dns = Dns(tmp_path, "localhost")
    dns.answer("127.0.0.2")
    by_name = launch.coordinator(worker_dns=(f"localhost:{port}",), prelude=dns.prelude, **right)
    assert by_name.client.generate("x", max_tokens=2, ignore_eos=True).finish.completion_tokens == 2
    assert "another name" in refusal(f"127.0.0.2:{port}", right)


def refusal(address, settings):
    flags = [f"--{name.replace('_', '-')}={path}" for name, path in settings.items() if path]
    _, err = ggufleet(
        "coordinator", "--worker", address, "--port=0", "--startup-seconds=3", *flags, status=1
    )
    [line] = err.splitlines()
    assert "secret" not in line
    return line


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"worker_token_file": "token"}, "refuses the token"),
        ({"worker_tls_ca": "ca"}, "that --worker-tls-ca did not sign"),
        ({"worker_tls_cert": None, "worker_tls_key": None}, "check --worker-tls-cert"),
    ],
)
def test_a_refused_credential_is_one_line(guarded, changes, words):
    worker, right, wrong = guarded
    assert words in refusal(worker.address, right | {k: wrong.get(v) for k, v in changes.items()})


def test_a_later_refusal_is_logged_once(launch, guarded):
    relay = launch.relay(launch.mock().address)
    coordinator = launch.coordinator(relay)
    assert coordinator.address
    relay.targets = [guarded[0].address]
    relay.reset()
    eventually(lambda: "pass --worker-tls-ca" in coordinator.log())
    dials = relay.dials
    eventually(lambda: relay.dials > dials + 1)
    assert coordinator.log().count("pass --worker-tls-ca") == 1


def test_status_shows_health_load_and_memory(launch, tmp_path):
    busy, loading = launch.mock(model="mo\x1bck"), launch.mock(loading=True)
    busy.status.MergeFrom(
        Status(running=3, waiting=1, kv_tokens_used=64, memory={"weights": 5 << 30})
    )
    identity, keys = write_identity(tmp_path), tmp_path / "keys"
    keys.write_text("operator a-key")
    access = {"api_keys_file": keys, "tls_cert": identity.cert, "tls_key": identity.key}
    coordinator = launch.coordinator(busy, loading, startup_seconds=2, **access)
    trust = "--tls-ca", identity.ca

    table, _ = ggufleet("status", coordinator.address, *trust, GGUFLEET_API_KEY="a-key")
    rows = [" ".join(row.split()) for row in table.splitlines()]
    assert f"{busy.address} serving mo\\x1bck 3/8 1 64/8,192 5,120 MiB a mock" in rows
    assert rows[-4] == f"{loading.address} is still loading"
    assert rows[-2:] == [
        "MODEL FILE STATE WORKERS QUEUED TASK",
        "mo\\x1bck one file serving 1 0 generate",
    ]
    workers = {each["address"]: each for each in status(coordinator, *trust, "--api-key=a-key")}
    assert workers[busy.address]["memory"] == {"weights": 5 << 30}
    assert workers[loading.address]["health"] == "loading"
    assert "API key" in ggufleet("status", coordinator.address, *trust, status=1)[1]
