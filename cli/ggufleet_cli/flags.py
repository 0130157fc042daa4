"""The flags that commands share. Each reads GGUFLEET_<FLAG>, whichever command has it."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from click.types import OptionHelpExtra

from ggufleet_cli.logs import LogStyle

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


class _Flag(click.Option):
    """An option whose errors name its variable and its range, which its help leaves out."""

    def get_help_extra(self, ctx: click.Context) -> OptionHelpExtra:
        extra = super().get_help_extra(ctx)
        extra.pop("envvars", None)
        extra.pop("range", None)
        return extra

    def make_metavar(self, ctx: click.Context) -> str:
        return super().make_metavar(ctx).removesuffix(" RANGE")


def flag(name: str, *more_names: str, **attributes: Any) -> Decorator:
    """Like click.option. `name` is the long one, as "--name" or "--name/--no-name"."""
    variable = "GGUFLEET_" + name.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    return click.option(
        name,
        *more_names,
        cls=_Flag,
        envvar=variable,
        show_envvar=True,
        show_default=True,
        **attributes,
    )


def together(*decorators: Decorator) -> Decorator:
    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def log_flag(*, server: bool = False, expose: bool = False) -> Decorator:
    """Starts logging. With `expose`, the command gets the style as `logs`, for its children."""

    def start(context: click.Context, _: click.Parameter, level: str) -> LogStyle:
        style = LogStyle(level, stamped=server, format=context.meta["log_format"])
        style.apply(str(context.info_name))
        return style

    def note_format(context: click.Context, _: click.Parameter, format: str) -> None:
        context.meta["log_format"] = format

    format_flag = flag(
        "--log-format",
        type=click.Choice(["text", "json"], case_sensitive=False),
        default="text",
        callback=note_format,
        is_eager=True,  # so that it comes before the level
        expose_value=False,
        help="json writes an object a line.",
    )
    level_flag = flag(
        "--log-level",
        "logs",
        type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
        default="info" if server else "warning",
        callback=start,
        expose_value=expose,
        help="The least that is logged, on standard error.",
    )
    return together(level_flag, format_flag)


api_key_flag = flag(
    "--api-key", help="Prefer its variable, GGUFLEET_API_KEY, which other users cannot see."
)
tls_ca_flag = flag(
    "--tls-ca", type=Path, help="Use TLS, and trust the authorities in this PEM file."
)
connection_flags = together(
    api_key_flag,
    flag("--tls", is_flag=True, help="Use TLS, and trust the public authorities."),
    tls_ca_flag,
)


def is_given(name: str) -> bool:
    """Whether the parameter is on the command line itself."""
    return click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE


def is_default(name: str) -> bool:
    """Whether neither the command line nor a variable sets the parameter."""
    return click.get_current_context().get_parameter_source(name) is ParameterSource.DEFAULT


def refuse_given(names: Iterable[str], reason: str) -> None:
    """Refuse parameters that would have no effect. Their variables may be for other commands."""
    for name in filter(is_given, names):
        label = "MODEL" if name == "model" else "--" + name.replace("_", "-")
        raise click.UsageError(f"{label} {reason}")


def model_argument(*, required: bool = True) -> Decorator:
    return click.argument("model", envvar="GGUFLEET_MODEL", required=required)


def find_model(model: str | None) -> Path:
    """The file that a MODEL names, downloaded if need be. None is the default model."""
    # Importing the hub's library takes longer than reading a file's header, so a path skips it.
    if model is not None and not model.startswith("hf:") and Path(model).is_file():
        return Path(model)
    from ggufleet.hub import DEFAULT_MODEL, resolve_model

    return resolve_model(DEFAULT_MODEL if model is None else model)
