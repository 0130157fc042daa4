"""/v1/responses, through the official package and held to its types."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from ggufleet.v1.worker_pb2 import Failure
from tests.coordinator.api.wire import CHAT, HELLO, RESPONSES, call, events, openai_of
from tests.coordinator.mock_worker import CACHED_TOKENS
from tests.ggufleet.client.fleets import THOUGHT_AND_CALLS, WEATHER, last_prompt
from tests.tiny import IM_END

TOOLS = [{"type": "function", **WEATHER}]
EVENT = TypeAdapter(ResponseStreamEvent)


@pytest.fixture(params=["whole", "streamed"])
def respond(request, api):
    def whole(input="Hello", **options):
        raw = api.responses.with_raw_response.create(model="", input=input, **options)
        return Response.model_validate_json(raw.text)

    def streamed(input="Hello", **options):
        stream = api.responses.create(model="", input=input, stream=True, **options)
        seen = [EVENT.validate_python(event.to_dict()) for event in stream]
        assert [event.sequence_number for event in seen] == list(range(len(seen)))
        response = seen[-1].response
        assert [e.item for e in seen if e.type == "response.output_item.done"] == response.output
        for item in response.output:
            deltas = [e.delta for e in seen if e.type.endswith("delta") and e.item_id == item.id]
            assert "".join(deltas) == (getattr(item, "arguments", None) or item.content[0].text)
        return response

    return whole if request.param == "whole" else streamed


def test_an_answer_and_its_usage(respond, worker):
    worker.say(b"Hi", IM_END)
    response = respond(instructions="Be kind.", metadata={"a": "b"}, temperature=0.5)
    assert (response.status, response.model, response.output_text) == ("completed", "mock", "Hi")
    assert (response.metadata, worker.sequences[-1].start.temperature) == ({"a": "b"}, 0.5)
    assert last_prompt(worker) == "system\nBe kind.\nuser\nHello\nassistant\n"
    usage, prompt = response.usage, len(worker.sequences[-1].start.tokens)
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (prompt, 3, prompt + 3)
    assert usage.input_tokens_details.cached_tokens == CACHED_TOKENS


def test_a_cut_call_is_incomplete_and_keeps_its_arguments(respond, worker):
    script = b'<tool_call>\n{"name": "weather", "arguments": {"city": "Os'
    worker.say(script)
    response = respond(tools=TOOLS, max_output_tokens=len(script))
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert [(item.status, item.arguments) for item in response.output] == [
        ("incomplete", '{"city": "Os')
    ]


def test_three_ways_to_go_on_give_the_prompt_of_a_chat(respond, api, coordinator, worker):
    worker.say(*THOUGHT_AND_CALLS)
    first = respond(tools=TOOLS, instructions="Only for the first.")
    thought, *calls = first.output
    assert thought.content[0].text == "Hmm."
    assert len("<think>\nHmm.\n</think>") <= first.usage.output_tokens_details.reasoning_tokens < 25
    assert [json.loads(each.arguments)["city"] for each in calls] == ["Oslo", "Lima"]

    worker.say(IM_END)
    made = [
        {"id": c.call_id, "function": {"name": c.name, "arguments": c.arguments}} for c in calls
    ]
    chat = [*HELLO, {"role": "assistant", "reasoning": "Hmm.", "tool_calls": made}]
    chat += [{"role": "tool", "tool_call_id": each.call_id, "content": "Wet."} for each in calls]
    call(
        coordinator, CHAT, {"messages": chat, "tools": [{"type": "function", "function": WEATHER}]}
    )
    expected = last_prompt(worker)
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "Wet."} for c in calls
    ]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for options in (
        {"input": results, "previous_response_id": first.id},
        {"input": [*HELLO, *first.output, *results], "store": False},
        {"input": [*HELLO, *references, *results]},
    ):
        count = api.responses.input_tokens.count(
            tools=TOOLS,
            input=options["input"],
            previous_response_id=options.get("previous_response_id"),
        )
        respond(tools=TOOLS, **options)
        assert last_prompt(worker) == expected
        assert count.input_tokens == len(api_tokens(coordinator, chat))


def api_tokens(coordinator, chat):
    body = {"messages": chat, "tools": [{"type": "function", "function": WEATHER}]}
    return call(coordinator, "/tokenize", body)[1]["tokens"]


def test_retrieval_branches_and_deletion(respond, api, worker):
    worker.say(b"one", IM_END)
    first = respond()
    assert api.responses.retrieve(first.id).to_dict() == first.to_dict()
    left, _ = (respond(text, previous_response_id=first.id) for text in ("Left", "Right"))
    assert "Left" not in last_prompt(worker)

    api.responses.delete(first.id)
    respond("More", previous_response_id=left.id)
    assert last_prompt(worker).split()[1::2] == ["Hello", "one", "Left", "one", "More"]
    for id in (first.id, respond(store=False).id, "resp_theirs"):
        for gone in (api.responses.retrieve, api.responses.delete):
            with pytest.raises(openai.NotFoundError, match="there is no response"):
                gone(id)
        with pytest.raises(openai.BadRequestError) as failure:
            respond(previous_response_id=id)
        assert failure.value.code == "previous_response_not_found"


def test_the_packages_own_stream_helper_and_parser(real_api):
    class Order(BaseModel):
        paid: bool

    options = {"model": "", "input": "Hi", "text_format": Order, "reasoning": {"effort": "none"}}
    with real_api.responses.stream(store=False, **options) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Order)


def test_a_failure_in_a_stream(coordinator, api, worker):
    worker.say(b"a", Failure(message="the device is broken"))
    *_, error, failed = map(EVENT.validate_python, events(coordinator, RESPONSES, {"input": "x"}))
    assert (error.type, error.message) == ("error", "the device is broken")
    assert (failed.type, failed.response.error.code) == ("response.failed", "server_error")
    with pytest.raises(openai.APIError, match="the device is broken"):
        list(api.responses.create(model="", input="x", stream=True))


def test_with_no_store_the_error_names_the_cure(launch, tmp_path):
    worker = launch.mock()
    worker.say(b"a", IM_END)
    with openai_of(launch.coordinator(worker, sessions=str(tmp_path))) as api:
        with pytest.raises(openai.InternalServerError, match="or send store: false"):
            api.responses.create(model="", input="x")
        assert api.responses.create(model="", input="x", store=False).output_text == "a"


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": []}, "input", "input has 0 entries"),
        ({"input": [{"role": "user"}]}, "input[0].content", "is missing"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type", "'web_search_call'"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0].type",
            "'input_image'",
        ),
        (
            {"input": [{"role": "", "content": "x"}], "instructions": "x"},
            "input[0].role",
            "is empty",
        ),
        ({"input": [{"id": "msg_theirs"}]}, "input[0].id", "no stored response"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "'web_search'"),
        ({"max_output_tokens": 0}, "max_output_tokens", "at least 1"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "must hold"),
        ({"background": True}, "background", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
    ],
)
def test_refusals(coordinator, worker, fields, param, words):
    status, answer = call(coordinator, RESPONSES, {"input": "x"} | fields)
    assert (status, answer["error"]["param"], worker.sequences) == (400, param, [])
    assert words in answer["error"]["message"]
