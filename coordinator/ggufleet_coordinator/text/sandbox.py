"""Runs a model's Jinja template as transformers does, within bounds of time and size."""

import inspect
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from types import BuiltinMethodType, FunctionType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.filters import make_attrgetter
from jinja2.parser import Parser
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

# This is processor time, so that the limit does not depend on how busy the machine is.
MAX_SECONDS = 2.0
# The most characters or items in the output and in any value, and the largest width or count.
MAX_SIZE = 1 << 24
# A number that is no width or count may be large, such as a Unix time or a bound in a schema.
_MAX_BITS = 1 << 14

# These filters never take a number as a width or a count, unlike center, indent or batch.
_SIZELESS_FILTERS = frozenset(
    {"default", "d", "format", "replace", "int", "select", "reject", "selectattr", "rejectattr"}
)

_DEADLINE = "deadline of this rendering"  # a name that no template can spell
# These match the part of each field of a format string that can hold a width or a precision.
_PERCENT_FIELD = re.compile(r"%(?:[^%]*\))?([-+#. *\d]*)")
_BRACE_FIELD = re.compile(r"\{([^{}]*\{?)")


class Refusal(jinja2.TemplateError):
    """The template called raise_exception."""


def parse(source: str) -> nodes.Template:
    return _SANDBOX.parse(source)


def add_filter(name: str, function: Callable[..., object]) -> None:
    _SANDBOX.filters[name] = function


def compile_bounded(tree: nodes.Template) -> jinja2.Template:
    """Adds the checks to `tree`, in place, and compiles it."""
    _AddChecks().visit(tree).set_environment(_SANDBOX)
    return _SANDBOX.from_string(tree)


def render(template: jinja2.Template, variables: dict[str, object]) -> str:
    return template.render({**variables, _DEADLINE: time.thread_time() + MAX_SECONDS})


def _size(value: object) -> int:
    """A value's length, with a number taken as a count of characters or items to make."""
    return abs(value) if isinstance(value, int) else _length(value)


def _length(value: object) -> int:
    return len(value) if isinstance(value, str | list | tuple) else 0


def _check_bits(bits: int) -> None:
    if bits > _MAX_BITS:
        raise jinja2.TemplateRuntimeError(f"a number went past the size limit of {_MAX_BITS} bits")


def _check_size(size: int) -> None:
    if size > MAX_SIZE:
        raise jinja2.TemplateRuntimeError(f"it went past the size limit of {MAX_SIZE}")


def _bounded(pieces: Iterable[str]) -> Iterator[str]:
    size = 0
    for piece in pieces:
        size += len(piece)
        _check_size(size)
        yield piece


def _replace(text: object, old: object, new: object, count: int | None = None) -> str:
    text, old, new = str(text), str(old), str(new)
    count = text.count(old) if count is None or count < 0 else min(count, text.count(old))
    _check_size(len(text) + count * (len(new) - len(old)))
    return text.replace(old, new, count)


def _join(value: Iterable[object], d: object = "", attribute: str | int | None = None) -> str:
    """Replaces Jinja's join filter. It keeps that filter's parameter names, which templates use."""
    items, separator = map(make_attrgetter(_SANDBOX, attribute), value), str(d)
    return _SANDBOX.concat(separator + str(x) if i else str(x) for i, x in enumerate(items))


def _format(text: object, *args: object, **kwargs: object) -> str:
    return _percent(str(text), kwargs or args)


def _percent(text: str, values: object) -> str:
    each = values if isinstance(values, tuple) else [values]
    named = values.values() if isinstance(values, Mapping) else []
    _check_fields(_PERCENT_FIELD.findall(text), [*each, *named])
    return text % values


def _check_fields(fields: list[str], values: Iterable[object]) -> None:
    """Bounds a format's output, as if each field were padded and given the largest value."""
    widths = sum(int(digits) for field in fields for digits in re.findall(r"\d+", field))
    width_from_value = any("*" in field or field.endswith("{") for field in fields)
    sizes = map(_size if width_from_value else _length, values)
    _check_size(widths + len(fields) * max(sizes, default=0))


@jinja2.pass_context
def _checked(context: Context, value: object) -> object:
    if time.thread_time() > context[_DEADLINE]:
        raise jinja2.TemplateRuntimeError(f"it ran for more than {MAX_SECONDS:g} seconds")
    if isinstance(value, int):
        _check_bits(value.bit_length())
    else:
        _check_size(_length(value))
    return value


def _checked_as_size(value: object) -> object:
    _check_size(_size(value))
    return value


class _OwnList(list[object]):
    """A list that the template made, and so may change, as Kimi's does. It may change no other."""


class _AddChecks(NodeTransformer):
    """Checks each turn of a loop, each argument, and each result that can outgrow its inputs."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        self.generic_visit(node)
        if isinstance(node, nodes.For):
            node.test = self._check(node.test or nodes.Const(True))
        if isinstance(node, nodes.List) and not node.items:
            return self._check(node, "own_list")
        if isinstance(node, nodes.Call | nodes.Filter):
            # The numbers in a call are checked by _Sandbox.call, which knows the function.
            sized = isinstance(node, nodes.Filter) and node.name not in _SIZELESS_FILTERS
            check = "checked_as_size" if sized else "checked"
            node.args = [self._check(argument, check) for argument in node.args]
            for keyword in node.kwargs:
                keyword.value = self._check(keyword.value, check)
        if isinstance(node, nodes.CallBlock):  # Jinja needs its call bare
            assert isinstance(node.call, nodes.Filter)
            node.call = node.call.node
        if isinstance(node, nodes.Call | nodes.Filter | nodes.Add | nodes.Mod | nodes.Concat):
            return self._check(node)
        return node

    @staticmethod
    def _check(node: nodes.Node, name: str = "checked") -> nodes.Expr:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Generation(Extension):
    """{% generation %} marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self) -> None:
        # The optimizer would evaluate constant expressions while compiling, unchecked.
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            optimized=False,
            extensions=[loopcontrols, _Generation],
        )
        self.filters.update(checked=_checked, checked_as_size=_checked_as_size, own_list=_OwnList)
        self.filters.update(tojson=_tojson, replace=_replace, join=_join, format=_format)
        self.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        del self.globals["lipsum"]

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%" and isinstance(left, str):
            return _percent(left, right)
        if isinstance(left, int) and isinstance(right, int):
            if operator == "*":
                _check_bits(left.bit_length() + right.bit_length())
            elif operator == "**":
                _check_bits(left.bit_length() * right)
        elif operator == "*":
            _check_size(_size(left) * _size(right))
        return super().call_binop(context, operator, left, right)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        own = isinstance(obj, _OwnList) and attr in ("append", "extend", "insert", "pop")
        return own or super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Checks, before it runs, how much a method such as str.center could allocate."""
        method = inspect.unwrap(function) if isinstance(function, FunctionType) else function
        owner = method.__self__ if isinstance(method, BuiltinMethodType) else None
        values = [*args, *kwargs.values()]
        match owner, owner is not None and method.__name__:
            case str(text), "replace":
                return _replace(text, *args)
            case str(text), "join":
                return _join(args[0], text)
            case str(text), "format":
                _check_fields(_BRACE_FIELD.findall(text), values)
            case str(text), "format_map":
                _check_fields(_BRACE_FIELD.findall(text), args[0].values())
            case dict() | list(), _:
                pass
            case _ if not isinstance(function, Macro) and function not in (Namespace, dict):
                _check_size(max(map(_size, values), default=0))
        return super().call(context, function, *args, **kwargs)

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        """Jinja joins the output with this, and that of every macro and block."""
        return "".join(_bounded(pieces))


def _tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own escapes HTML and sorts keys, which is not what models were trained on.
    value = list(value) if isinstance(value, Iterator) else value  # as from the map filter
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: object) -> NoReturn:
    raise Refusal(str(message))


def _strftime_now(layout: str) -> str:
    return datetime.now().strftime(layout)


_SANDBOX = _Sandbox()
