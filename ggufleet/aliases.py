"""Keeps the modules and names of earlier releases importable after they move.

Nothing is imported until a program asks for an old name. tests/release fails on a missing row.
"""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

ALIASES = {
    # A module that moved. Both paths give the same module object.
    "ggufleet.asking": "ggufleet.client.options",
    "ggufleet.channel": "ggufleet.rpc.channel",
    "ggufleet.coordinators": "ggufleet.client.coordinators",
    "ggufleet.credentials": "ggufleet.rpc.credentials",
    "ggufleet.replies": "ggufleet.client.replies",
    "ggufleet.resuming": "ggufleet.client.resuming",
    "ggufleet.retelling": "ggufleet.client.replay",
    "ggufleet.serving": "ggufleet.rpc.server",
    "ggufleet.sessions": "ggufleet.client.sessions",
    "ggufleet.status": "ggufleet.rpc.status",
    "ggufleet.streams": "ggufleet.client.streams",
    "ggufleet.vocabulary": "ggufleet.modelfile.vocabulary",
    # A name that moved or was renamed, as MODULE:NAME with the module's path of today. The module
    # on the left calls `keep_old_names(__name__)`.
    "ggufleet.client:AsyncClient": "ggufleet.client.clients:AsyncClient",
    "ggufleet.client:AsyncSessions": "ggufleet.client.sessions:AsyncSessions",
    "ggufleet.client:AsyncStream": "ggufleet.client.streams:AsyncStream",
    "ggufleet.client:ChatOptions": "ggufleet.client.options:ChatOptions",
    "ggufleet.client:Client": "ggufleet.client.clients:Client",
    "ggufleet.client:ConnectionOptions": "ggufleet.client.coordinators:ConnectionOptions",
    "ggufleet.client:Conversation": "ggufleet.client.options:Conversation",
    "ggufleet.client:Model": "ggufleet.client.replies:Model",
    "ggufleet.client:Options": "ggufleet.client.options:Options",
    "ggufleet.client:Reply": "ggufleet.client.replies:Reply",
    "ggufleet.client:Sessions": "ggufleet.client.sessions:Sessions",
    "ggufleet.client:Stream": "ggufleet.client.streams:Stream",
    "ggufleet.client.replay:Retelling": "ggufleet.client.replay:ReplayFilter",
    "ggufleet.client.resuming:Bookmark": "ggufleet.client.resuming:ResumeCursor",
    "ggufleet.client.resuming:Memory": "ggufleet.client.resuming:StreamProgress",
}


def keep_old_names(module_name: str) -> None:
    """Make the module answer to the old names that ALIASES lists for it."""

    def look_up(name: str) -> object:
        if (target := ALIASES.get(f"{module_name}:{name}")) is None:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        home, _, new_name = target.partition(":")
        return getattr(importlib.import_module(home), new_name)

    vars(sys.modules[module_name])["__getattr__"] = look_up


class MovedModules:
    """Finds and loads, for `sys.meta_path`, the modules that ALIASES lists."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in ALIASES:
            return None
        return importlib.util.spec_from_loader(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes a placeholder, so that the real module keeps its own `__spec__`."""

    def exec_module(self, placeholder: ModuleType) -> None:
        name = placeholder.__name__
        sys.modules[name] = importlib.import_module(ALIASES[name])
