"""Ways to call a coordinator over HTTP: through the official packages, and by hand."""

import json
from contextlib import closing
from http.client import HTTPConnection

import anthropic
import openai

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]


def openai_of(server, api_key="unused"):
    return openai.OpenAI(
        base_url=f"http://{server.addresses[1]}/v1",
        api_key=api_key,
        max_retries=0,
        timeout=60,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


def anthropic_of(server, api_key="unused"):
    return anthropic.Anthropic(
        base_url=f"http://{server.addresses[1]}",
        api_key=api_key,
        max_retries=0,
        timeout=60,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
    )


def send(server, path, body, method="POST", **headers):
    """A connection with a request under way. A dict is sent as JSON, and all else as it is."""
    connection = HTTPConnection(server.addresses[1], timeout=60)
    connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
    return closing(connection)


def call(server, path, body, method="POST", **headers):
    """The status and the JSON."""
    with send(server, path, body, method, **headers) as connection:
        response = connection.getresponse()
        return response.status, json.load(response)


def events(server, path, body):
    with send(server, path, body | {"stream": True}) as connection:
        return read_events(connection)


def read_events(connection):
    """The JSON of each event of a stream. An event's name must be its type."""
    frames = connection.getresponse().read().decode().removesuffix("\n\n").split("\n\n")
    parsed = []
    for frame in frames:
        fields = dict(line.split(": ", 1) for line in frame.split("\n"))
        if fields["data"] != "[DONE]":
            parsed.append(json.loads(fields["data"]))
            assert parsed[-1].get("type") == fields.get("event")
    return parsed
