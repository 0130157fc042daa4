import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from ggufleet.errors import RequestError
from ggufleet.sampling import check_sampling
from ggufleet_cli.flags import find_model, flag, log_flag, model_argument
from ggufleet_cli.logs import LogStyle
from ggufleet_cli.settings import device_flags, template_flag
from ggufleet_cli.supervisor.local_fleet import LocalFleet
from ggufleet_worker.settings import WorkerSettings

if TYPE_CHECKING:
    from ggufleet import Client, Finish, Options, Stream

_Turns = list[dict[str, str]]

_CUT_SHORT = {"max_tokens": "; stopped by --max-tokens", "context": "; the context is full"}


@click.command()
@model_argument(required=False)
@flag("--prompt", "-p", help="Answer this and exit. Without it, chat.")
@flag("--system", help="A system message to begin with.")
@flag("--raw", is_flag=True, help="Continue the prompt as it is, with no chat template.")
@flag("--temperature", default=0.7, help="0 always takes the likeliest token.")
@flag("--top-k", default=0, help="Keep only the k likeliest tokens. 0 is no limit.")
@flag("--top-p", default=1.0, help="Keep the fewest likeliest tokens that reach this share.")
@flag("--max-tokens", type=click.IntRange(1, 2**31 - 1), help="The longest answer.")
@flag("--seed", type=click.IntRange(0, 2**64 - 1), help="Makes answers repeatable.")
@template_flag
@device_flags
@log_flag(expose=True)
def run(
    model: str | None,
    prompt: str | None,
    system: str | None,
    raw: bool,
    temperature: float,
    top_k: int,
    top_p: float,
    max_tokens: int | None,
    seed: int | None,
    logs: LogStyle,
    **flags: Any,
) -> None:
    """Answer a prompt, or chat, through a coordinator and a worker of its own.

    MODEL is hf:HuggingFaceTB/SmolLM2-135M-Instruct by default. Answers go to standard output and
    all else to standard error. In a chat, Ctrl-C stops an answer, /clear forgets the conversation
    and Ctrl-D leaves.
    """
    if raw and (prompt is None or system is not None):
        raise click.UsageError("--raw needs --prompt, and takes no --system")
    check_sampling(temperature, top_k, top_p)
    options: Options = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "max_tokens": max_tokens,
        "seed": seed,
    }
    opening = [] if system is None else [{"role": "system", "content": system}]
    # Room for one sequence is all that one user can fill.
    worker = WorkerSettings(find_model(model), port=0, max_sequences=1, **flags)

    with LocalFleet([worker], logs, port=0, worker_wait_seconds=0) as fleet:
        from ggufleet.client.clients import Client  # while the worker loads

        with Client(fleet.wait_ready().grpc) as client:
            [served] = client.models()
            _say(f"{served.name} on {served.devices[0]}")
            if prompt is None:
                _chat(client, opening, options)
            elif raw:
                _show(client.stream_generate(prompt, **options))
            else:
                _show(client.stream_chat([*opening, _turn("user", prompt)], **options))


def _chat(client: "Client", opening: _Turns, options: "Options") -> None:
    history = opening
    for line in _lines():
        if line.strip() == "/clear":
            history = opening
        elif line.strip():
            asked = [*history, _turn("user", line)]
            try:
                with client.stream_chat(asked, **options) as stream, suppress(KeyboardInterrupt):
                    _show(stream)
                if answer := stream.result().text:
                    history = [*asked, _turn("assistant", answer)]
            except RequestError as error:
                _say(f"refused: {error}; /clear starts a new conversation")


def _lines() -> Iterator[str]:
    editing = sys.stdin.isatty() and sys.stdout.isatty()
    if editing:
        with suppress(ImportError):
            import readline  # noqa: F401  (importing it gives input() editing and recall)
    while True:
        if sys.stdin.isatty() and not editing:  # input() would write its prompt among the answers
            click.echo("> ", err=True, nl=False)
        try:
            yield input("> " if editing else "")
        except UnicodeDecodeError:
            _say(f"refused: the line is not {sys.stdin.encoding} text")
        except EOFError:
            if sys.stdin.isatty():
                _say("")
            return


def _show(stream: "Stream") -> None:
    ending = ""
    with stream:
        try:
            for piece in stream:
                ending = "\n"
                _write(piece.text)
        finally:
            _write(ending)
    _say(_speed(stream.result().finish))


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
