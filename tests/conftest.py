"""The models that tests share."""

import os
import signal
from pathlib import Path

import pytest

from ggufleet.errors import DeviceError
from ggufleet_kernels.devices import find_devices
from tests.tiny import write_tiny_model

# A shell's background job ignores Ctrl-C, and so would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
# They would inherit nohup's ignoring of SIGHUP too. A handler that does nothing is not inherited.
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def device(request):
    """The test runs on each back end that this machine has."""
    try:
        return find_devices(request.param)[0]
    except DeviceError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("models") / "tiny.gguf")


@pytest.fixture(scope="session")
def smollm2():
    """SmolLM2-135M-Instruct as an F16 GGUF file, downloaded and converted on first use."""
    from ggufleet.hub import DEFAULT_MODEL, resolve_model

    # A host with no network can be given a file of its own.
    return resolve_model(os.environ.get("GGUFLEET_TEST_SMOLLM2") or DEFAULT_MODEL)


@pytest.fixture(scope="session")
def smollm2_source():
    """The folder of safetensors that `smollm2` is converted from."""
    from huggingface_hub import snapshot_download

    from ggufleet.convert.writer import SETTINGS_FILES

    files = [*SETTINGS_FILES, "model.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))


@pytest.fixture(scope="session")
def shared():
    """Test data that is kept outside the repository."""
    folder = Path(os.environ.get("GGUFLEET_SHARED") or Path(__file__).parents[2] / "shared")
    if not folder.is_dir():
        pytest.skip(f"{folder} is absent; set GGUFLEET_SHARED to the folder of shared test data")
    return folder
