from types import SimpleNamespace

import pytest

from tests.cli.command import running
from tests.tiny import CONTROLS, TOKENS, write_tiny_model

SAMPLING = {"temp": 0.6, "top_k": 2, "top_p": 7.0, "penalty_repeat": 1.5, "mirostat": 2}
"""What the `served` model's file recommends. Its top_p is out of range."""


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    """`ggufleet serve` with HTTP, which tests share."""
    metadata = {f"general.sampling.{key}": value for key, value in SAMPLING.items()}
    model = write_tiny_model(tmp_path_factory.mktemp("models") / "tiny.gguf", metadata=metadata)
    flags = "--port", 0, "--http-port", 0, "--cors-origin", "http://a.example,http://b.example"
    with running("serve", model, *flags) as serve:
        grpc, http = serve.ready()
        yield SimpleNamespace(model=model, command=serve, grpc=grpc, url=f"http://{http}")


@pytest.fixture(scope="package")
def endless_model(tmp_path_factory):
    """It answers in letters until its long context is full, since it may use no other token."""
    from gguf import TokenType

    types = [
        TokenType.NORMAL if token.isascii() and token.isalpha() else TokenType.UNUSED
        for token in TOKENS
    ]
    template = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
    keys = {
        "tokens": [f"unused{index}" if t in CONTROLS else t for index, t in enumerate(TOKENS)],
        "token_type": list(map(int, types)),
        "bos_token_id": None,
        "eos_token_id": None,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    path = tmp_path_factory.mktemp("models") / "endless.gguf"
    return write_tiny_model(
        path, context=32768, metadata=metadata | {"tokenizer.chat_template": template}
    )
