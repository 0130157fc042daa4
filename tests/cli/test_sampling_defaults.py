"""A file's general.sampling.* keys are shown always, and used only on request."""

import json
from urllib.request import urlopen

from ggufleet import Client
from ggufleet.client.options import chat_request
from ggufleet.v1.inference_pb2 import ChatRequest
from tests.cli.command import ggufleet, running

RECOMMENDED = {"temperature": 0.6, "top_k": 2, "repetition_penalty": 1.5}
NEUTRAL = {"temperature": 1, "top_k": 0, "repetition_penalty": 1}


def answer(address, **options):
    with Client(address) as client:
        return client.chat("Hi", seed=3, max_tokens=24, **options).text


def test_they_are_shown(served):
    with Client(served.grpc) as client:
        assert client.models()[0].sampling_defaults == RECOMMENDED
    lines = " ".join(ggufleet("inspect", served.model)[0].split())
    used = "sampling temperature 0.6 top_k 2 repetition_penalty 1.5"
    assert f"{used} top_p 7.0 (not used) mirostat 2 (not used)" in lines


def test_a_server_that_opts_in_fills_what_a_request_leaves_out(served):
    neutral, recommended = answer(served.grpc, **NEUTRAL), answer(served.grpc, **RECOMMENDED)
    assert answer(served.grpc) == neutral != recommended
    flags = "--port", 0, "--http-port", 0, "--sampling-defaults", "model"
    with running("serve", served.model, *flags) as serve:
        grpc, http = serve.ready()
        assert (answer(grpc), answer(grpc, **NEUTRAL)) == (recommended, neutral)
        body = {"messages": [{"role": "user", "content": "Hi"}], "seed": 3, "max_tokens": 24}
        for options, expected in (({}, recommended), (NEUTRAL, neutral)):
            url, payload = f"http://{http}/v1/chat/completions", json.dumps(body | options).encode()
            with urlopen(url, payload) as response:
                assert json.load(response)["choices"][0]["message"]["content"] == expected


def test_a_zero_is_told_from_no_value():
    def flags(options):
        return options.top_k_is_set, options.min_p_is_set

    for given in ({}, {"top_k": 0}, {"min_p": 0}, {"top_k": None, "min_p": None}):
        expected = given.get("top_k") == 0, given.get("min_p") == 0
        assert flags(chat_request(ChatRequest, "Hi", given).options) == expected


def test_run_puts_them_between_its_defaults_and_its_flags(served):
    flags = "--address", served.grpc, "-p", "Hi", "--seed", 3, "--max-tokens", 24, "--top-k", 50
    assert ggufleet("run", *flags)[0] == answer(served.grpc, temperature=0.7, top_k=50) + "\n"
    out, _ = ggufleet("run", *flags, "--sampling-defaults", "model")
    assert out == answer(served.grpc, **RECOMMENDED | {"top_k": 50}) + "\n"
