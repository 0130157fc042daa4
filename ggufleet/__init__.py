"""Serve GGUF language models over gRPC."""

import importlib
import sys
from typing import TYPE_CHECKING

from ggufleet.aliases import ALIASES, MovedModules
from ggufleet.errors import GgufleetError, RequestError

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "ChatOptions",
    "Client",
    "ConnectionOptions",
    "DeadlineError",
    "EmbedOptions",
    "Embeddings",
    "Finish",
    "GgufleetError",
    "Message",
    "Model",
    "Options",
    "OverloadedError",
    "Piece",
    "RankedDocument",
    "Ranking",
    "Reply",
    "RequestError",
    "RerankOptions",
    "ServerError",
    "Session",
    "SessionBusyError",
    "Stream",
    "Token",
    "Tool",
    "ToolCall",
    "UnauthenticatedError",
    "UnavailableError",
    "UnknownModelError",
    "UnknownSessionError",
]

sys.meta_path.append(MovedModules())

if TYPE_CHECKING:
    from ggufleet.client.clients import AsyncClient, Client
    from ggufleet.client.coordinators import ConnectionOptions
    from ggufleet.client.embeddings import (
        Embeddings,
        EmbedOptions,
        RankedDocument,
        Ranking,
        RerankOptions,
    )
    from ggufleet.client.options import ChatOptions, Message, Options, Tool
    from ggufleet.client.replies import Finish, Model, Piece, Reply, Token, ToolCall
    from ggufleet.client.sessions import Session
    from ggufleet.client.streams import AsyncStream, Stream
    from ggufleet.rpc.status import (
        DeadlineError,
        OverloadedError,
        ServerError,
        SessionBusyError,
        UnauthenticatedError,
        UnavailableError,
        UnknownModelError,
        UnknownSessionError,
    )
else:
    # Every module of the project imports this one, and most have no use for gRPC.
    _HOMES = {
        "client.options": ("ChatOptions", "Message", "Options", "Tool"),
        "client.clients": ("AsyncClient", "Client"),
        "client.coordinators": ("ConnectionOptions",),
        "client.embeddings": (
            "EmbedOptions",
            "Embeddings",
            "RankedDocument",
            "Ranking",
            "RerankOptions",
        ),
        "client.replies": ("Finish", "Model", "Piece", "Reply", "Token", "ToolCall"),
        "client.sessions": ("Session",),
        "rpc.status": (
            "DeadlineError",
            "OverloadedError",
            "ServerError",
            "SessionBusyError",
            "UnauthenticatedError",
            "UnavailableError",
            "UnknownModelError",
            "UnknownSessionError",
        ),
        "client.streams": ("AsyncStream", "Stream"),
    }

    def __getattr__(name):
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"ggufleet.{module}"), name)
        if f"ggufleet.{name}" in ALIASES:
            return importlib.import_module(f"ggufleet.{name}")
        raise AttributeError(f"module 'ggufleet' has no attribute {name!r}")
