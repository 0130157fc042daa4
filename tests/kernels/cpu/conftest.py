import pytest

from ggufleet_kernels.cpu.native.instructions import usable_instruction_sets


@pytest.fixture(params=usable_instruction_sets(), ids=lambda instructions: instructions.name)
def instructions(request):
    """Each instruction set that this machine can run, in turn."""
    return request.param


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """A cold cache. Kernels written in a test need one, since keys do not cover their source."""
    monkeypatch.setenv("GGUFLEET_KERNEL_CACHE", str(tmp_path))
    return tmp_path
