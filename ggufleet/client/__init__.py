"""The Python clients of a fleet. Callers import their names from `ggufleet` itself."""

from typing import TYPE_CHECKING

from ggufleet.aliases import keep_old_names

if TYPE_CHECKING:
    from ggufleet.client.clients import AsyncClient, Client

__all__ = ["AsyncClient", "Client"]

keep_old_names(__name__)
