"""Files as Windows saves them, with a BOM and CRLF, work as clean ones do."""

import json
import ssl
from urllib.request import Request, urlopen

from ggufleet import Client
from tests.certificates import write_identity
from tests.cli.command import ggufleet, running


def save(path, text):
    path.write_text(text, "utf-8-sig", newline="\r\n")
    return path


def test_keys_tokens_certificates_and_templates(tiny_model, tmp_path):
    ca, cert, key = (save(path, path.read_text()) for path in write_identity(tmp_path))
    keys = save(tmp_path / "keys", "first k1\n# Zoë's\nsecond k2\n")
    template = save(tmp_path / "template", "Q\n{{ messages[0]['content'] }}\n")
    (tmp_path / "clean").write_text("secret\n")
    tls = "--tls-cert", cert, "--tls-key", key, "--port", 0
    token = "--worker-token-file", save(tmp_path / "token", "secret\n")

    with running("worker", tiny_model, *tls, *token, "--chat-template", template) as worker:
        flags = "--worker", worker.ready()[0], "--worker-tls-ca", ca, "--api-keys-file", keys
        more = "--worker-token-file", tmp_path / "clean", "--http-port", 0
        with running("coordinator", *flags, *more, *tls) as coordinator:
            grpc, http = coordinator.logged(r"ready: listens on (\S+), .* https://(\S+)/metrics")
            with Client(grpc, api_key="k1", tls_ca=ca) as client:
                assert client.chat("Z", max_tokens=1).finish.prompt_tokens == len("Q\nZ")
            request = Request(f"https://{http}/v1/models", headers={"Authorization": "Bearer k2"})
            with urlopen(request, context=ssl.create_default_context(cafile=ca)) as response:
                assert json.load(response)["data"][0]["id"] == "tiny"


def test_utf_16_is_refused_with_the_cure(tmp_path):
    (tmp_path / "keys").write_text("first k1\n", "utf-16")
    flags = "--worker", "127.0.0.1:1", "--api-keys-file", tmp_path / "keys"
    assert "saved as UTF-8" in ggufleet("coordinator", *flags, status=1)[1]
