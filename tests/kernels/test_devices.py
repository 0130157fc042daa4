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


@pytest.mark.parametrize(
    ("written", "device", "stages"),
    [
        ("cuda:1", "cuda:1", ["cuda:1"]),
        ("cuda:1,0", "cuda:1,0", ["cuda:1", "cuda:0"]),
        ("cuda:0, cuda:01", "cuda:0,1", ["cuda:0", "cuda:1"]),
        ("cuda:0,0", "cuda:0,0", ["cuda:0", "cuda:0"]),
    ],
)
def test_a_list_of_gpus_is_one_workers_device(monkeypatch, written, device, stages):
    monkeypatch.setattr(devices, "_usable_gpus", lambda: ["cuda:0", "cuda:1"])
    assert devices.find_devices(written) == [device]
    assert devices.stage_devices(device) == stages


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("cuda:0,2", "no usable cuda:2; choose from cuda:0, cuda:1"),
        ("cuda:0,", "unknown device 'cuda:0,'.*cuda:N,M"),
        ("cuda:0,cpu", "--gpu-layers leaves layers on the CPU"),
    ],
)
def test_a_bad_list_of_gpus_is_refused_with_its_cure(monkeypatch, written, message):
    monkeypatch.setattr(devices, "_usable_gpus", lambda: ["cuda:0", "cuda:1"])
    with pytest.raises(DeviceError, match=message):
        devices.find_devices(written)


def test_a_bad_device_is_refused_even_if_no_layer_would_run_on_it():
    assert devices.first_device("cuda:7", gpu_layers=0) == "cpu"
    with pytest.raises(DeviceError, match="unknown device 'gpu'"):
        devices.first_device("gpu", gpu_layers=0)


def test_a_bad_choice_of_peer_copies_is_refused_before_any_gpu_is_opened(monkeypatch):
    monkeypatch.setattr(devices, "_usable_gpus", lambda: ["cuda:7"])
    monkeypatch.setenv("GGUFLEET_PEER_COPIES", "no")
    with pytest.raises(DeviceError, match="GGUFLEET_PEER_COPIES is 'no'; use auto or off"):
        devices.open_backend("cuda:7,7")
