"""Two ways to call a coordinator over HTTP."""

import json
from contextlib import closing
from http.client import HTTPConnection

import openai

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]


def openai_of(server):
    return openai.OpenAI(
        base_url=f"http://{server.addresses[1]}/v1",
        api_key="unused",
        max_retries=0,
        timeout=60,
        http_client=openai.DefaultHttpxClient(trust_env=False),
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
