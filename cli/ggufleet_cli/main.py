"""The entry point: finds the command, and turns whatever stops it into one line."""

import importlib
import os
import sys
from typing import NoReturn

import click

from ggufleet.errors import GgufleetError
from ggufleet_cli.logs import explain, log_failure

COMMANDS = {
    "run": "Answer a prompt, or chat.",
    "batch": "Answer a file of requests in OpenAI's batch format.",
    "serve": "Serve a model from this machine: a coordinator and its workers.",
    "worker": "Run a model on one device, for coordinators.",
    "coordinator": "Serve the public API from workers that run elsewhere.",
    "status": "Show a coordinator's workers.",
    "pull": "Download models ahead of time.",
    "inspect": "Describe a model, and say whether it can run.",
    "plan": "Work out what a model takes of a GPU's memory.",
    "doctor": "Check the driver, the GPUs and the compiler.",
    "tokenize": "Turn standard input into token ids.",
    "convert": "Make a GGUF file from safetensors.",
    "bench": "Measure tokens a second, as a client sees them.",
}


class _LazyGroup(click.Group):
    """Imports only the command that is asked for, and none to list them."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"ggufleet_cli.commands.{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="ggufleet", message="%(prog)s %(version)s")
def ggufleet() -> None:
    """Serve GGUF language models over gRPC.

    A MODEL is the path of a GGUF file, or hf:OWNER/REPO[@REVISION][:QUANT] on Hugging Face. Every
    flag also reads a variable: --http-port reads GGUFLEET_HTTP_PORT, and so on.
    """


def main() -> NoReturn:
    # Nothing here uses BLAS, whose threads would spin on every core as each process starts.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # gRPC's core would write a line of its own for every failed handshake, and never in JSON.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        sys.exit(ggufleet(prog_name="ggufleet", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "ggufleet"
        _fail(f"{error.format_message().rstrip('.')}; see `{command} --help`", error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(130)
    except (GgufleetError, OSError) as error:
        _fail(str(error))
    except Exception as error:
        _fail(explain(error))


def _fail(message: str, status: int = 1) -> NoReturn:
    log_failure(message)
    # If stdout is what failed, Python would try it again on the way out and complain.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.exit(status)
