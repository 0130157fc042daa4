"""A tiny model that was trained with its MTP block, behind a real worker on each back end."""

import pytest

from ggufleet.errors import DeviceError
from ggufleet_kernels.devices import find_devices
from tests.worker.conftest import Launcher
from tests.worker.peer import guess_of

COUNT = 60


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_most_drafts_are_accepted(device, tmp_path):
    try:
        device, *_ = find_devices(device)
    except DeviceError as error:
        pytest.skip(str(error))
    pytest.importorskip("transformers")
    from tests.worker.model.trained_mtp import sentence, write_trained

    texts = [sentence(first, 3, 4 + first + COUNT) for first in range(4)]
    with Launcher(write_trained(tmp_path / "model.gguf")) as launcher:
        worker = launcher.worker(device=device, speculate="mtp", max_sequences=16, kv_tokens=512)
        peer, prompts = launcher.peer(worker), [text[:-COUNT] for text in texts]
        for temperature in (0.7, 0):
            replies = peer.generate(prompts, COUNT, temperature=temperature)
        assert [[*map(guess_of, reply)] for reply in replies] == [text[-COUNT:] for text in texts]
        drafts, drafted, accepted = (
            worker.metric(f"spec_decode_num_{name}_total", drafter="mtp")
            for name in ("drafts", "draft_tokens", "accepted_tokens")
        )
    print(f"{accepted:.0f} of {drafted:.0f} tokens were accepted, in {drafts:.0f} drafts")
    assert drafted > 1.5 * drafts > COUNT  # A draft is shorter than 3 while commits are late.
    assert accepted > 0.9 * drafted
