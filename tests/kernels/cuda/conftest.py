import pytest

from ggufleet.errors import DeviceError
from ggufleet_kernels.devices import find_devices


@pytest.fixture(params=["auto", "portable", "ampere", "ada"])
def cuda(request, monkeypatch):
    """A GPU's name. The test runs on its best kernels, then as on lesser cards."""
    try:
        device, *_ = find_devices("cuda")
    except DeviceError as error:
        pytest.skip(str(error))
    monkeypatch.setenv("GGUFLEET_CUDA_KERNELS", request.param)
    return device
