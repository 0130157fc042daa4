"""Writes vectors as an EmbedResponse."""

import asyncio

from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.requests.pooling import INLINE_FLOATS, PooledReply


async def embed_response(reply: PooledReply) -> api.EmbedResponse:
    slow = reply.values.size > INLINE_FLOATS
    return await asyncio.to_thread(_write, reply) if slow else _write(reply)


def _write(reply: PooledReply) -> api.EmbedResponse:
    response = api.EmbedResponse(
        model=reply.model,
        fingerprint=reply.fingerprint,
        prompt_tokens=reply.prompt_tokens,
        truncated=reply.truncated,
    )
    # On the wire an Embedding is a header and then its floats, so no float need become an object.
    first = reply.values[0]
    header = api.Embedding(values=first.tolist()).SerializeToString()[: -first.nbytes]
    for row in reply.values:
        response.embeddings.add().MergeFromString(header + row.tobytes())
    return response
