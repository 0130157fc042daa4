"""The models that tests share, and how long shared servers live."""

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


class Folder(pytest.Package):
    """A package with no __init__.py, so that the servers of its fixtures end with its last test.

    They would otherwise last the session, and each takes about 1% of a core while it is idle.
    """

    def setup(self):
        """There is no __init__.py to import."""


def pytest_collect_directory(path, parent):
    return Folder.from_parent(parent, path=path)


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
