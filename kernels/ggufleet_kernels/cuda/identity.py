"""Names a GPU in a way that does not depend on which others a process can see."""

from uuid import UUID

from cuda.bindings import driver as cu


def gpu_uuid(index: int) -> str | None:
    """Of the GPU, or of its MIG instance. CUDA must have been started."""
    status, device = cu.cuDeviceGet(index)
    if int(status):
        return None
    # In the bindings of CUDA 12, only the second version tells MIG instances apart.
    status, uuid = getattr(cu, "cuDeviceGetUuid_v2", cu.cuDeviceGetUuid)(device)
    return None if int(status) else str(UUID(bytes=bytes(uuid.bytes)))
