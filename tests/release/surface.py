"""Prints, as a JSON object of facts, what the version on PYTHONPATH offers to programs.

Standard input is a JSON object that lists the names to look up in each module.
"""

import importlib
import inspect
import json
import sys
import typing

import click
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from ggufleet_cli.main import COMMANDS, ggufleet

SCALARS = (str, bytes, int, float, type(None))


def python_facts(module_name, names):
    module = importlib.import_module(module_name)
    yield module_name, "a module"
    if module_name.endswith("_pb2"):
        yield from proto_facts(FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb))
    for name in names:
        if hasattr(module, name):
            yield from object_facts(f"{module_name}:{name}", getattr(module, name))


def object_facts(path, value):
    yield path, repr(value) if isinstance(value, SCALARS) else "defined"
    if typing.is_typeddict(value):
        yield f"{path} offers", list(value.__annotations__)
        yield f"{path} requires", list(value.__required_keys__)
    elif inspect.isclass(value):
        yield (
            f"{path} bases offers",
            [c.__name__ for c in value.__mro__ if issubclass(c, Exception)],
        )
        for base in reversed(value.__mro__):
            if base.__module__.startswith("ggufleet"):
                yield from member_facts(path, value, base)
    elif inspect.isfunction(value) or inspect.ismethod(value):
        yield from signature_facts(path, value)


def member_facts(path, cls, base):
    for name in vars(base).get("__annotations__", ()):
        if not name.startswith("_"):
            yield f"{path}.{name}", "defined"
    for name, member in vars(base).items():
        if not name.startswith("_") or (name.endswith("__") and inspect.isfunction(member)):
            yield from object_facts(f"{path}.{name}", getattr(cls, name))


def signature_facts(path, function):
    parameters = inspect.signature(function).parameters.values()
    yield f"{path} is async", inspect.iscoroutinefunction(function)
    named = [
        each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    yield f"{path} requires", [each.name for each in named if each.default is each.empty]
    yield f"{path} offers", [each.name if each in named else each.kind.name for each in parameters]
    for index, each in enumerate(named):
        if each.kind != each.KEYWORD_ONLY:
            yield f"{path}({index})", each.name
        if each.default is not each.empty:
            default = "a function" if callable(each.default) else repr(each.default)
            yield f"{path}({each.name}=)", default


def proto_facts(file):
    if file.service:  # A caller in another language has copied only the files that it needed.
        yield f"{file.name} requires", list(file.dependency)


def command_facts():
    for command in COMMANDS:
        parameters = ggufleet.get_command(click.Context(ggufleet), command).params
        infos = [each.to_info_dict() for each in parameters]
        arguments = [info for info in infos if info["param_type_name"] == "argument"]
        yield f"ggufleet {command} requires", [i["opts"][0] for i in infos if i["required"]]
        for info in infos:
            label = arguments.index(info) if info in arguments else info["opts"][0]
            path = f"ggufleet {command} {label}"
            yield path, repr([info[key] for key in ("default", "envvar", "nargs", "multiple")])
            words = [] if info in arguments else [*info["opts"], *info["secondary_opts"]]
            yield f"{path} offers", [*words, *info["type"].get("choices", ())]


if __name__ == "__main__":
    facts = dict(command_facts())
    for module_name, names in json.load(sys.stdin).items():
        facts.update(python_facts(module_name, names))
    json.dump(facts, sys.stdout)
