import pytest

from ggufleet.errors import DeviceError
from ggufleet_kernels import devices


@pytest.mark.parametrize(
    ("vendor", "kind", "found"),
    [("0x10de", "0x030200", True), ("0x10de", "0x040300", False), ("0x8086", "0x030000", False)],
)
def test_a_gpu_is_seen_on_the_bus_with_no_driver(tmp_path, vendor, kind, found):
    device = tmp_path / "sys/bus/pci/devices/0000:01:00.0"
    device.mkdir(parents=True)
    (device / "vendor").write_text(f"{vendor}\n")
    (device / "class").write_text(f"{kind}\n")
    assert devices.has_nvidia_gpu(tmp_path) == found


@pytest.mark.parametrize(
    ("present", "visible", "level"),
    [(True, "0", "WARNING"), (True, "", "INFO"), (False, "0", "INFO")],
)
def test_auto_warns_when_it_passes_over_a_gpu(monkeypatch, caplog, present, visible, level):
    def unusable():
        raise DeviceError("the driver is old; update it")

    monkeypatch.setattr(devices, "_usable_gpus", unusable)
    monkeypatch.setattr(devices, "has_nvidia_gpu", lambda: present)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    caplog.set_level("INFO")
    assert devices.find_devices("auto") == ["cpu"]
    [record] = caplog.records
    assert record.levelname == level
    assert "the driver is old; update it" in record.message
