"""Who may attach to a worker, and what one caller can learn of another."""

from datetime import UTC, datetime

import grpc
import pytest
from cryptography.hazmat.primitives import serialization

from ggufleet.errors import GgufleetError
from ggufleet.rpc.credentials import (
    Keys,
    channel_credentials,
    check_exposure,
    read_keys,
    read_token,
    server_credentials,
)
from ggufleet_worker.server import WorkerSettings, run_worker
from tests.certificates import write_identity
from tests.worker.peer import prompt
from tests.worker.probes import get, serving

TOKEN = "c0ffee-5ecret"


def test_a_token_guards_all_but_health(launch, tmp_path):
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    worker = launch.worker(worker_token_file=tmp_path / "token")
    for wrong in (None, TOKEN[:-1], TOKEN + "x"):
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            launch.peer(worker, token=wrong)
    assert launch.peer(worker, token=TOKEN).generate([[70]], 1)
    assert serving(worker.address, "")
    assert TOKEN[:-1] not in worker.log() + str(worker.samples())


def test_tls_and_mutual_tls(launch, tmp_path):
    ours, theirs = write_identity(tmp_path / "ours"), write_identity(tmp_path / "theirs")
    plain = launch.worker(tls_cert=ours.cert, tls_key=ours.key)
    mutual = launch.worker(tls_cert=ours.cert, tls_key=ours.key, tls_ca=ours.ca)
    assert launch.peer(plain, credentials=channel_credentials(ours.ca)).generate([[70]], 1)
    assert launch.peer(mutual, credentials=channel_credentials(*ours)).generate([[70]], 1)
    for worker, files in [
        (plain, [None]),
        (plain, [theirs.ca]),
        (mutual, [ours.ca]),
        (mutual, [ours.ca, theirs.cert, theirs.key]),
    ]:
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            launch.peer(worker, credentials=channel_credentials(*files))
    assert get(mutual.addresses[1], "/readyz") == 200


def test_a_bad_certificate_or_key_is_named(tmp_path):
    ca, cert, key = write_identity(tmp_path / "ours")
    other, junk, locked = write_identity(tmp_path / "other"), tmp_path / "junk", tmp_path / "locked"
    old = write_identity(tmp_path / "old", not_after=datetime(2020, 1, 1, tzinfo=UTC))
    junk.write_bytes(b"\xff" * 99)
    encryption = serialization.BestAvailableEncryption(b"password")
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption
    locked.write_bytes(
        serialization.load_pem_private_key(key.read_bytes(), None).private_bytes(*form)
    )
    for files, words in [
        ((cert, None), "--tls-cert and --tls-key go together"),
        ((None, None, ca), "--tls-ca needs --tls-cert"),
        ((tmp_path / "absent", key), "cannot read --tls-cert .*absent: No such file"),
        ((cert, tmp_path), "cannot read --tls-key .*: Is a directory"),
        ((junk, key), "--tls-cert .*junk must hold certificates"),
        ((key, cert), "--tls-cert .*key.pem must hold certificates"),
        ((cert, junk), "--tls-key .*junk must hold the private key"),
        ((cert, other.key), "--tls-key .* must hold the private key"),
        ((cert, locked), "--tls-key .*locked is encrypted"),
        ((cert, key, junk), "--tls-ca .*junk must hold certificates"),
        ((old.cert, old.key), "--tls-cert .* has expired"),
    ]:
        with pytest.raises(GgufleetError, match=words):
            server_credentials(*files)
    with pytest.raises(GgufleetError, match="--worker-tls-ca"):
        channel_credentials(junk, flags="--worker-tls")


@pytest.mark.parametrize("contents", ["", "\n", f"{TOKEN} two", f"{TOKEN}é", TOKEN * 100])
def test_a_bad_token_file_is_refused_and_not_quoted(tmp_path, contents):
    (tmp_path / "token").write_text(contents)
    with pytest.raises(GgufleetError, match="must hold one word") as error:
        read_token(tmp_path / "token")
    assert TOKEN not in str(error.value)


def test_keys_are_known_by_name(tmp_path):
    (tmp_path / "keys").write_text("# teams\n\nsearch  one\r\nmail\ttwo\n")
    keys = read_keys(tmp_path / "keys")
    assert [keys.identify(each) for each in ("Bearer one", "bearer two")] == ["search", "mail"]
    for header in (None, "", "one", "Bearer", "Bearer on", "Basic one", "Bearer \udcff"):
        assert keys.identify(header) is None
    assert Keys({}).identify("Bearer ") is None


@pytest.mark.parametrize(
    "contents", ["# none", TOKEN, f"a {TOKEN} b", f"a {TOKEN}\nb {TOKEN}", f"a b {TOKEN}"]
)
def test_a_bad_keys_file_is_refused_and_not_quoted(tmp_path, contents):
    (tmp_path / "keys").write_text(contents)
    with pytest.raises(GgufleetError, match="--api-keys-file") as error:
        read_keys(tmp_path / "keys")
    assert TOKEN not in str(error.value).replace(str(tmp_path), "")


def test_listening_beyond_loopback_takes_credentials_or_a_flag():
    for host in ("127.0.0.1", "localhost", "::1"):
        check_exposure(host, guarded=False, insecure=False, cure="a key")
    for host in ("0.0.0.0", "::", ""):
        with pytest.raises(GgufleetError, match="pass a key, or --insecure"):
            check_exposure(host, guarded=False, insecure=False, cure="a key")
        check_exposure(host, guarded=True, insecure=False, cure="a key")
        check_exposure(host, guarded=False, insecure=True, cure="a key")


def test_tls_alone_does_not_guard_a_worker(tmp_path):
    _, cert, key = write_identity(tmp_path)
    # A port that cannot be bound, so that nothing listens even if the rule fails.
    settings = WorkerSettings(tmp_path, host="0.0.0.0", port=-1, tls_cert=cert, tls_key=key)
    with pytest.raises(GgufleetError, match="--worker-token-file or --tls-ca, or --insecure"):
        run_worker(settings, print)


def test_prefixes_are_shared_only_under_one_salt(peer):
    tokens, cached, replies = prompt(40, seed=710), [], []
    for salt in (b"a", b"b", b"", b"a", b"b"):
        replies += peer.generate([tokens], 2, cache_salt=salt)
        cached += peer.last_cached
    assert cached == [0, 0, 0, 32, 32]
    assert all(reply == replies[0] for reply in replies)
