"""/v1/completions, and what text and sampling must do over HTTP as over gRPC."""

import openai
import pytest
from openai.types import Completion

from ggufleet.sampling import NO_TOKEN, noise_key
from tests.coordinator.api.wire import openai_of
from tests.coordinator.mock_worker import CONTEXT, D_Y, E_N, X_E, vocabulary
from tests.tiny import CHATML, END_OF_TEXT, IM_END, IM_START

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the package calls this route


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def complete(request, api):
    """The text and the finish reason."""

    def complete(prompt="x", **options):
        answer = api.completions.create(model="", prompt=prompt, stream=request.param, **options)
        choices = [chunk.choices[0] for chunk in answer] if request.param else answer.choices
        return "".join(choice.text for choice in choices), choices[-1].finish_reason

    return complete


@pytest.mark.parametrize(
    ("script", "options", "expected"),
    [
        ([b"Hi", IM_END, b"more"], {}, ("Hi", "stop")),
        ([b"Hi", END_OF_TEXT, b"more"], {}, ("Hi", "stop")),
        ([b"a" * 99], {}, ("a" * 16, "length")),
        ([b"a" * 99, IM_END], {"max_tokens": None}, ("a" * 99, "stop")),
        (["a🦊b".encode()], {"max_tokens": 3}, ("a", "length")),
        (["a🦊b".encode()], {"max_tokens": 6}, ("a🦊b", "length")),
        ([X_E, b"N", D_Y], {"stop": ["never", "END"]}, ("x", "stop")),
        ([b"x", E_N, IM_END], {"stop": "END"}, ("xEN", "stop")),
        ([b"x", E_N, D_Y], {"stop": "END", "max_tokens": 2}, ("xEN", "length")),
        ([b"a", IM_START, b"b"], {"stop": "<|im_start|>"}, ("a", "stop")),
    ],
)
def test_text_and_its_end(complete, worker, script, options, expected):
    worker.say(*script)
    assert complete(**options) == expected


def test_prompts_around_the_context(complete, worker):
    worker.say(b"abc")
    assert complete([1] * (CONTEXT - 1)) == ("a", "length")
    assert complete([1] * CONTEXT) == ("", "length")
    with pytest.raises(openai.BadRequestError, match=f"{CONTEXT + 1} tokens.* {CONTEXT}$"):
        complete([1] * (CONTEXT + 1))


def test_logits_that_are_not_finite_fail_one_request(complete, worker):
    worker.say(b"a", NO_TOKEN)
    with pytest.raises(openai.APIError, match="logits are not finite") as failure:
        complete()
    assert failure.value.type == "server_error"
    worker.say(b"a", IM_END)
    assert complete() == ("a", "stop")


def test_zero_is_a_seed_and_a_drawn_seed_is_reported(api, worker):
    worker.say(IM_END)
    answers = [api.completions.create(model="", prompt="x", seed=s) for s in (0, None, None)]
    seeds = [answer.choices[0].seed for answer in answers]
    assert (seeds[0], len(set(seeds))) == (0, 3)
    assert [each.start.noise_key for each in worker.sequences] == list(map(noise_key, seeds))


def test_greedy_and_no_limit_in_all_their_spellings(real_api):
    def text(temperature, top_k=0):
        options = {"temperature": temperature, "seed": 1, "extra_body": {"top_k": top_k}}
        return real_api.completions.create(model="", prompt="x", **options).choices[0].text

    assert text(0) == text(1e-40) == text(1, top_k=1) != text(1) == text(1, top_k=2**31 - 1)


def test_only_a_template_or_a_raw_prompt_yields_control_tokens(launch):
    template = (
        "{% if messages[0].content == 'Boo' %}{{ raise_exception('Be polite') }}{% endif %}"
        "{{ bos_token }}{{ strftime_now('%Y') | tojson }}"
    ) + CHATML
    worker = launch.mock(vocabulary=vocabulary(chat_template=template, add_bos=True))
    worker.say(IM_END)
    api = launch.enter_context(openai_of(launch.coordinator(worker)))
    with pytest.raises(openai.BadRequestError, match="Be polite"):
        api.chat.completions.create(model="", messages=[{"role": "user", "content": "Boo"}])
    quote = "<|endoftext|><|im_end|>"
    api.chat.completions.create(model="", messages=[{"role": "user", "content": quote}])
    api.completions.create(model="", prompt=quote)
    chat, raw = (list(each.start.tokens) for each in worker.sequences)
    assert (chat[0], chat.count(END_OF_TEXT), chat.count(IM_END)) == (END_OF_TEXT, 1, 1)
    assert raw == [END_OF_TEXT, IM_END]


def test_several_prompts(real_api):
    def complete(prompt):
        return real_api.completions.create(model="", prompt=prompt, n=2, seed=1, max_tokens=4)

    batch = Completion.model_validate(complete(["a", "bc"]).to_dict())
    alone = [*complete("a").choices, *complete([[98, 99]]).choices]
    assert [(c.index, c.text) for c in batch.choices] == [*enumerate(c.text for c in alone)]
    assert batch.usage.prompt_tokens == 3


@pytest.mark.parametrize("prompt", ["xéy", [*"xéy".encode()]], ids=["text", "ids"])
def test_echo_scores_a_prompt(real_api, real, prompt):
    options = {"model": "", "prompt": prompt, "echo": True, "max_tokens": 0}
    [choice] = real_api.completions.create(logprobs=2, **options).choices
    scores = real.client.generate(prompt, max_tokens=0, prompt_logprobs=2).prompt
    assert (choice.text, choice.finish_reason) == ("xéy", "length")
    assert choice.logprobs.tokens == ["x", r"bytes:\xc3", r"bytes:\xa9", "y"]
    assert choice.logprobs.text_offset == [0, 1, 1, 2]
    assert choice.logprobs.token_logprobs == [token.logprob for token in scores]
    assert choice.logprobs.top_logprobs[0] is None
    for top, token in zip(choice.logprobs.top_logprobs[1:], scores[1:], strict=True):
        assert set(top.values()) == {each.logprob for each in (token, *token.alternatives)}
    [plain] = real_api.completions.create(**options).choices
    assert (plain.text, plain.logprobs) == ("xéy", None)


def test_a_streamed_echo_equals_the_whole(real_api):
    letters = {str(token): 100 for token in b"abc"}
    options = {"model": "", "prompt": "xy", "echo": True, "logprobs": 1, "logit_bias": letters}
    [whole] = real_api.completions.create(seed=2, max_tokens=40, **options).choices
    chunks = real_api.completions.create(seed=2, max_tokens=40, stream=True, **options)
    pieces = [chunk.choices[0] for chunk in chunks]
    assert "".join(piece.text for piece in pieces) == whole.text == "".join(whole.logprobs.tokens)
    assert whole.logprobs.text_offset == list(range(42))
    for name, values in whole.logprobs:
        assert [value for piece in pieces for value in getattr(piece.logprobs, name)] == values
