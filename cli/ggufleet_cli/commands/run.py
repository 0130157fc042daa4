import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO, cast

import click

from ggufleet.errors import RequestError
from ggufleet.sampling import check_sampling
from ggufleet_cli.flags import (
    connection_flags,
    find_model,
    flag,
    is_default,
    is_given,
    log_flag,
    model_argument,
    refuse_given,
)
from ggufleet_cli.interrupts import ctrl_c_calls, signals_deferred
from ggufleet_cli.logs import LogStyle, escape
from ggufleet_cli.prompts import read_turns
from ggufleet_cli.settings import device_flags, sampling_flag, speculation_flags, template_flag
from ggufleet_cli.supervisor.local_fleet import LocalFleet
from ggufleet_worker.settings import WorkerSettings

if TYPE_CHECKING:
    from ggufleet import ChatOptions, Client, Finish, Model, Options, Stream

_Turns = list[dict[str, str]]

_OPTIONS = "temperature", "top_k", "top_p", "max_tokens", "seed"
_CONNECTION = "api_key", "tls", "tls_ca"
_CUT_SHORT = {"max_tokens": "; stopped by --max-tokens", "context": "; the context is full"}
_LIST_SECONDS = 10
_HELP = """\
/clear   forget the conversation
/help    show this
/exit    leave, as Ctrl-D does
Ctrl-C stops an answer. Up recalls an earlier turn. A pasted block is one turn."""


@click.command()
@model_argument(required=False)
@flag("--prompt", "-p", help="Answer this and exit. Without it, chat.")
@flag(
    "--prompt-file",
    type=click.File(encoding="utf-8-sig"),
    help="Answer all that this file holds, and exit. - is standard input.",
)
@flag("--system", help="A system message to begin with.")
@flag("--raw", is_flag=True, help="Continue the prompt as it is, with no chat template.")
@flag("--temperature", default=0.7, help="0 always takes the likeliest token.")
@flag("--top-k", default=0, help="Keep only the k likeliest tokens. 0 is no limit.")
@flag("--top-p", default=1.0, help="Keep the fewest likeliest tokens that reach this share.")
@sampling_flag
@flag("--max-tokens", type=click.IntRange(1, 2**31 - 1), help="The longest answer.")
@flag("--seed", type=click.IntRange(0, 2**64 - 1), help="Makes answers repeatable.")
@flag(
    "--reasoning-effort",
    type=click.Choice(["none", "minimal", "low", "medium", "high", "xhigh", "max"]),
    help="How hard the model thinks, if its template reads this.",
)
@flag("--history/--no-history", default=True, help="Keep a terminal's turns, for Up to recall.")
@flag("--address", metavar="HOST:PORT", help="Talk to this fleet. MODEL is then one of its names.")
@connection_flags
@template_flag
@device_flags
@speculation_flags
@log_flag(expose=True)
def run(
    model: str | None,
    prompt: str | None,
    prompt_file: TextIO | None,
    system: str | None,
    raw: bool,
    sampling_defaults: str,
    reasoning_effort: str | None,
    history: bool,
    address: str | None,
    logs: LogStyle,
    **flags: Any,
) -> None:
    """Answer a prompt, or chat, with a model on this machine or with a fleet.

    MODEL is hf:HuggingFaceTB/SmolLM2-135M-Instruct by default. Answers go to standard output and
    all else to standard error. In a chat, /help lists the commands.
    """
    prompt = _choose_prompt(prompt, prompt_file)
    if raw and (prompt is None or system is not None):
        raise click.UsageError("--raw needs --prompt or --prompt-file, and takes no --system")
    chosen = {name: flags.pop(name) for name in _OPTIONS}
    check_sampling(chosen["temperature"], chosen["top_k"], chosen["top_p"])
    connection = {name: flags.pop(name) for name in _CONNECTION}
    opening = [] if system is None else [{"role": "system", "content": system}]

    # GGUFLEET_ADDRESS and GGUFLEET_MODEL may both be set, for other commands. The first alone must
    # not send a prompt off this machine, so it counts only beside a MODEL that is a fleet's name.
    is_local = model and (model.startswith("hf:") or os.path.isfile(os.path.expanduser(model)))
    if address and (is_given("address") or (model and not is_local)):
        refuse_given(flags, "is for a model on this machine, not for --address")
        fleet = _remote(address, None if is_local and not is_given("model") else model, connection)
    else:
        fleet = _local(model, logs, flags)

    with fleet as (client, served):
        if served.task != "generate":
            raise RequestError(
                f"{served.name} can only {served.task}; give a model that generates, "
                f"or serve this one with `ggufleet serve`"
            )
        _say(escape(f"{served.name} on {', '.join(dict.fromkeys(served.devices))}"))
        if sampling_defaults == "model":
            recommended = served.sampling_defaults.items()
            chosen |= {n: value for n, value in recommended if n not in chosen or is_default(n)}
        options = cast("Options", chosen | {"model": served.name})
        chat_options = cast("ChatOptions", {**options, "reasoning_effort": reasoning_effort})
        if prompt is None:
            _chat(client, opening, chat_options, read_turns(keep_history=history))
            return
        with signals_deferred():
            stream = (
                client.stream_generate(prompt, **options)
                if raw
                else client.stream_chat([*opening, _turn("user", prompt)], **chat_options)
            )
        if not _show(stream):
            raise click.Abort


def _choose_prompt(prompt: str | None, file: TextIO | None) -> str | None:
    if file is None or (is_given("prompt") and not is_given("prompt_file")):
        return prompt
    refuse_given(["prompt"], "and --prompt-file are both given; choose one")
    try:
        text = file.read()
    except UnicodeDecodeError:
        raise click.UsageError(f"--prompt-file {file.name} is not UTF-8 text") from None
    if not text:
        raise click.UsageError(f"--prompt-file {file.name} is empty")
    return text


@contextmanager
def _local(
    model: str | None, logs: LogStyle, flags: dict[str, Any]
) -> Iterator[tuple["Client", "Model"]]:
    # Room for one sequence is all that one user can fill.
    worker = WorkerSettings(find_model(model), port=0, max_sequences=1, **flags)
    with LocalFleet([worker], logs, port=0, worker_wait_seconds=0) as fleet:
        from ggufleet import Client  # It is imported while the worker loads.

        with Client(fleet.wait_ready().grpc) as client:
            [served] = client.models()
            yield client, served


@contextmanager
def _remote(
    address: str, name: str | None, connection: dict[str, Any]
) -> Iterator[tuple["Client", "Model"]]:
    from ggufleet import Client

    if address.startswith(("http://", "https://")):
        raise click.UsageError("--address takes the gRPC port as HOST:PORT, not a URL")
    with Client(address.split(","), **connection) as client:
        models = client.models(timeout=_LIST_SECONDS)
        matches = [model for model in models if name in (None, model.name)]
        if name is None:
            matches = [model for model in models if model.task == "generate"] or matches
        if not models:
            raise RequestError(f"{address} has no worker yet; see `ggufleet status {address}`")
        if len(matches) != 1:
            names = ", ".join(model.name for model in models)
            raise RequestError(f"{address} serves {names}; give one of those names as MODEL")
        yield client, matches[0]


def _chat(client: "Client", opening: _Turns, options: "ChatOptions", turns: Iterator[str]) -> None:
    if sys.stdin.isatty():
        _say("/help lists the commands")
    history = opening
    for turn in turns:
        if (command := turn.strip()) == "/exit":
            return
        if command == "/help":
            _say(_HELP)
        elif command == "/clear":
            history = opening
        elif command:
            asked = [*history, _turn("user", turn)]
            try:
                with signals_deferred():
                    stream = client.stream_chat(asked, **options)
                _show(stream)
                if answer := stream.result().text:
                    history = [*asked, _turn("assistant", answer)]
            except RequestError as error:
                _say(f"refused: {error}; /clear starts a new conversation")


def _show(stream: "Stream") -> bool:
    """Write the answer as it comes. Return False if Ctrl-C stopped it."""
    ending, reasoning = "", False
    with ctrl_c_calls(stream.cancel) as stopped, stream:
        try:
            for piece in stream:
                ending = "\n"
                # Without its reasoning on the screen, a thinking model would seem to hang.
                if piece.reasoning and sys.stderr.isatty():
                    reasoning = True
                    click.secho(piece.reasoning, err=True, nl=False, dim=True)
                if piece.text and reasoning:
                    reasoning = False
                    _say("\n")
                _write(piece.text)
        finally:
            _write(ending)
    if stopped.is_set():
        return False
    _say(_speed(stream.result().finish))
    return True


def _speed(finish: "Finish") -> str:
    seconds = finish.total_seconds - finish.first_token_seconds
    later = finish.completion_tokens - 1
    rate = f" at {later / seconds:,.1f} tokens/s" if later > 0 and seconds > 0 else ""
    return (
        f"[{finish.prompt_tokens} tokens in, first out after {finish.first_token_seconds:.2f} s; "
        f"{finish.completion_tokens} out{rate}; seed {finish.seed}"
        f"{_CUT_SHORT[finish.limit] if finish.limit else ''}]"
    )


def _turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _write(text: str) -> None:
    click.echo(text.encode(sys.stdout.encoding, "replace"), nl=False)


def _say(line: str) -> None:
    click.echo(line, err=True)
