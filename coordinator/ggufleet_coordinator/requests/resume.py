"""Takes up a reply where its caller's last coordinator left it.

A piece holds all the text that its tokens have set free. So the tokens that a caller received
rebuild the very state that the lost coordinator had when it sent them, held-back text included.
"""

import hashlib
from collections.abc import Sequence

from ggufleet.errors import RequestError
from ggufleet.rpc.status import UnavailableError
from ggufleet.v1 import inference_pb2 as api
from ggufleet_coordinator.requests.output import ReplyOutput
from ggufleet_coordinator.requests.prepared import PreparedRequest
from ggufleet_coordinator.requests.validation import check_token_ids


class OtherOriginError(UnavailableError):
    """The stream to resume has another file or prompt than the request that is to take it up."""


def origin_of(fingerprint: str, prompt: Sequence[int]) -> bytes:
    """Hashes the model's file and the prompt's tokens, so that a resume can check both."""
    tokens = api.TokenIds(ids=prompt).SerializeToString()
    return hashlib.sha256(b"%b %b" % (fingerprint.encode(), tokens)).digest()[:16]


def replay_choices(
    request: PreparedRequest, resume: api.Resume
) -> list[tuple[ReplyOutput, Sequence[int]]]:
    """Returns the output and the tokens of each unfinished choice. It may run on a thread."""
    if not request.options.HasField("seed"):
        raise RequestError.about("seed", "is not set; with resume it must be the Opening's")
    if (count := len(resume.choices)) != (wanted := request.options.n or 1):
        raise RequestError.about("resume.choices", f"has {count} entries; it must have n, {wanted}")
    if resume.origin != request.origin:  # Another coordinator may have the right workers.
        raise OtherOriginError(
            "the stream began on a different file of this model, or with a different prompt, and "
            "cannot go on here; send the request anew"
        )
    unfinished: list[tuple[ReplyOutput, Sequence[int]]] = []
    for choice, received in enumerate(resume.choices):
        if received.finished:
            continue
        field, tokens = f"resume.choices[{choice}].token_ids", list(received.token_ids)
        check_token_ids(field, tokens, request.text.tokenizer.size)
        output = ReplyOutput(request, choice)
        if len(request.prompt) + len(tokens) > request.length_limit()[0] or output.replay(tokens):
            raise RequestError.about(
                field, "reaches the reply's end; it must be of an unfinished one"
            )
        unfinished.append((output, tokens))
    return unfinished
