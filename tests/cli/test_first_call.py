"""The call that `serve` prints works when pasted into a shell."""

import json
import os
import subprocess
from urllib.request import Request, urlopen

from tests.certificates import write_identity
from tests.cli.command import COMMAND, environment, running
from tests.deploy.tools import program
from tests.tiny import write_tiny_model


def paste(serve, **variables):
    line = serve.logged(r"(?m)^  ((?:curl|ggufleet) .*)\n")
    path = f"{COMMAND.parent}{os.pathsep}{os.environ['PATH']}"
    env = environment(PATH=path, no_proxy="127.0.0.1", **variables)
    return subprocess.run(line, shell=True, env=env, capture_output=True, check=True)


def test_with_http(served):
    program("curl")
    assert json.loads(paste(served.command).stdout)["choices"][0]["message"]["role"] == "assistant"


def test_with_keys_and_tls_and_a_model_that_cannot_chat(tmp_path):
    program("curl")
    model = write_tiny_model(tmp_path / "base.gguf", metadata={"tokenizer.chat_template": None})
    identity = write_identity(tmp_path)
    (tmp_path / "keys").write_text("first hunter2\n")
    flags = (
        "--api-keys-file",
        tmp_path / "keys",
        "--tls-cert",
        identity.cert,
        "--tls-key",
        identity.key,
    )
    with running("serve", model, "--port", 0, "--http-port", 0, *flags) as serve:
        reply = json.loads(paste(serve, GGUFLEET_API_KEY="hunter2").stdout)
        assert reply["object"] == "text_completion"
        assert "hunter2" not in serve.log()


def test_without_http(tiny_model):
    with running("serve", tiny_model, "--port", 0) as serve:
        assert b"tokens in" in paste(serve).stderr
        assert "add --http-port 8080" in serve.log()


def test_a_listed_origin_may_call(served):
    request = Request(f"{served.url}/v1/models", headers={"Origin": "http://b.example"})
    with urlopen(request) as response:
        assert response.headers["access-control-allow-origin"] == "http://b.example"
