"""Agent frameworks run a tool loop on a served model, with nothing changed but the address.

Each is imported by its own test, since together they take seconds to import.
"""

import asyncio
import os
from typing import Literal

import pytest
from pydantic import BaseModel

from tests.coordinator.api.forecaster import ANSWER, THOUGHT, write_forecaster
from tests.coordinator.processes import eventually

MODEL = "forecaster"
QUESTION = "Is it raining in Oslo?"
ASKED = [{"role": "user", "content": QUESTION}]

pytestmark = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


class Place(BaseModel):
    city: Literal["Oslo"]


@pytest.fixture(scope="module")
def served(module_launch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("forecaster")
    worker = module_launch.worker(write_forecaster(folder / f"{MODEL}.gguf"), name=MODEL)
    return module_launch.coordinator(worker, sessions=str(folder / "sessions.db"))


@pytest.fixture(autouse=True)
def environment(served, monkeypatch):
    """Points the packages at the coordinator, and switches their tracing off."""
    address = f"http://{served.addresses[1]}"
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "LANGSMITH_", "LANGCHAIN_")):
            monkeypatch.delenv(name)
    for name, value in {
        "OPENAI_BASE_URL": f"{address}/v1",
        "OPENAI_API_KEY": "unused",
        "ANTHROPIC_BASE_URL": address,
        "ANTHROPIC_API_KEY": "unused",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def weather(served):
    """The tool. The loop must call it once, and take two requests, of which none is a bad one."""

    def counts():
        return [served.metric("requests_total", status=s) for s in ("OK", "INVALID_ARGUMENT")]

    cities, (good, bad) = [], counts()

    def weather(city: Literal["Oslo"]) -> str:
        """Tells today's weather in a city."""
        cities.append(city)
        return "Rain."

    yield weather
    assert cities == ["Oslo"]
    eventually(lambda: counts() == [good + 2, bad])


def test_openai_chat(weather, streamed):
    import openai

    with openai.OpenAI() as client:

        def step(messages):
            tools = [openai.pydantic_function_tool(Place, name="weather")]
            options = {"model": MODEL, "messages": messages, "tools": tools}
            if not streamed:
                return client.chat.completions.parse(**options).choices[0].message
            with client.chat.completions.stream(**options) as stream:
                return stream.get_final_completion().choices[0].message

        first = step(ASKED)
        [call] = first.tool_calls
        result = weather(call.function.parsed_arguments.city)
        answer = step([*ASKED, first, {"role": "tool", "tool_call_id": call.id, "content": result}])
    assert (first.reasoning_content, answer.content) == (THOUGHT, ANSWER)


def test_openai_responses(weather, streamed):
    import openai

    with openai.OpenAI() as client:

        def step(**options):
            options |= {
                "model": MODEL,
                "tools": [openai.pydantic_function_tool(Place, name="weather")],
            }
            if not streamed:
                return client.responses.parse(**options)
            with client.responses.stream(**options) as stream:
                return stream.get_final_response()

        first = step(input=QUESTION)
        thought, call = first.output
        result = {"type": "function_call_output", "call_id": call.call_id}
        result["output"] = weather(call.parsed_arguments.city)
        answer = step(input=[result], previous_response_id=first.id)
    assert (thought.content[0].text, answer.output_text) == (THOUGHT, ANSWER)


def test_anthropic(weather, streamed):
    import anthropic

    with anthropic.Anthropic() as client:
        options = {"model": MODEL, "max_tokens": 1024, "messages": ASKED, "stream": streamed}
        runner = client.beta.messages.tool_runner(tools=[anthropic.beta_tool(weather)], **options)
        assert runner.until_done().content[0].text == ANSWER


@pytest.mark.parametrize("provider", ["openai-chat", "openai-responses", "anthropic"])
def test_pydantic_ai(weather, streamed, provider):
    from pydantic_ai import Agent

    agent = Agent(f"{provider}:{MODEL}", instructions="Be brief.", tools=[weather])

    async def run():
        async with agent:
            if not streamed:
                return (await agent.run(QUESTION)).output
            async with agent.run_stream(QUESTION) as result:
                return await result.get_output()

    assert asyncio.run(run()) == ANSWER


@pytest.mark.parametrize("responses", [False, True], ids=["chat", "responses"])
def test_openai_agents(weather, streamed, responses):
    import openai
    from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool

    agent = Agent(
        "Forecaster", instructions="Be brief.", model=MODEL, tools=[function_tool(weather)]
    )

    async def run():
        async with openai.AsyncOpenAI() as client:
            provider = OpenAIProvider(openai_client=client, use_responses=responses)
            config = RunConfig(model_provider=provider, tracing_disabled=True)
            if not streamed:
                return (await Runner.run(agent, QUESTION, run_config=config)).final_output
            result = Runner.run_streamed(agent, QUESTION, run_config=config)
            async for _ in result.stream_events():
                pass
            return result.final_output

    assert asyncio.run(run()) == ANSWER


@pytest.mark.parametrize(
    ("provider", "options"),
    [("openai", {}), ("openai", {"use_responses_api": True}), ("anthropic", {})],
    ids=["chat", "responses", "anthropic"],
)
def test_langchain(weather, streamed, provider, options):
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    model = init_chat_model(MODEL, model_provider=provider, streaming=streamed, **options)
    agent = create_agent(model, [weather], system_prompt="Be brief.")
    assert agent.invoke({"messages": ASKED})["messages"][-1].text == ANSWER
