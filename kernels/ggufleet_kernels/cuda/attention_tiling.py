"""Which attention kernel takes a step, and how it is cut into blocks. No choice changes a bit."""

from collections.abc import Sequence
from dataclasses import dataclass

from ggufleet.errors import DeviceError
from ggufleet_kernels.backend import KvType
from ggufleet_kernels.cache_shape import head_page_bytes
from ggufleet_kernels.cuda.attention_tasks import TaskLimits
from ggufleet_kernels.cuda.layout import ceil_div
from ggufleet_kernels.cuda.program import Define, Target
from ggufleet_kernels.cuda.tiling import FEW_ROWS
from ggufleet_kernels.weights import Attention

_SLICE = 256  # the most of a head that src/heads.cuh caches in one piece
_TILE_PAGES = 4
_SMALL_STEP = 128  # rows
_WARPGROUPS = {64: 3, 128: 2, 256: 2, 512: 2}  # of src/attention_prompts.cu, by head size


@dataclass(frozen=True)
class AttentionTiling:
    kernel: str
    limits: TaskLimits
    threads: int
    resident: int
    shared_bytes: int
    defines: dict[str, Define]


def tile_attention(
    attention: Attention, kv_type: KvType, rows: int, decoding: bool, target: Target
) -> AttentionTiling:
    """For a step of up to `rows` rows."""
    size, group = attention.head_size, attention.heads // attention.kv_heads
    if size not in (*range(16, _SLICE + 1, 16), 2 * _SLICE) or group > _block_rows(size):
        raise DeviceError(
            f"this model has heads of {size}, {group} to a KV head; the CUDA kernels take "
            "up to 64 heads of a multiple of 16 up to 256, or up to 16 of 512; use --device cpu"
        )
    decoding = decoding and group <= 16
    # A small step is mostly short runs, which prefer more and smaller blocks, unless those spill.
    large = not decoding and (rows > _SMALL_STEP or size > 128)
    if large and target.hopper and kv_type == "f16" and size in _WARPGROUPS:
        return _warp_specialized(attention, target)

    # As many as registers allow. A few decoding rows would rather have a deeper ring.
    resident = (3 if size <= 64 else 2 if size <= 128 else 1) + (decoding and rows > FEW_ROWS)
    width = min(size, _SLICE)
    narrow = decoding or size > width
    queries = 0 if decoding and size == width else 2 * _block_rows(size) * size
    widened = (kv_type != "f16") * _TILE_PAGES * head_page_bytes(width, "f16")
    fixed = queries + widened
    in_bulk = target.hopper and decoding and rows > FEW_ROWS  # Fewer rows would feel its latency.
    few = target.hopper and decoding and not in_bulk and kv_type == "f16" and size in (64, 128)
    static = 4096 * narrow + 128 * in_bulk + 256 * few  # scores to exchange, barriers and peaks
    slot = _TILE_PAGES * head_page_bytes(width, kv_type)
    slots = max(2, min(6, (target.shared_each(resident) - fixed - static) // slot))
    defines: dict[str, Define] = {
        "DECODING": decoding,
        # With more than a block to a multiprocessor, a ring keeps memory busier.
        "FEW_TASKS": few * (target.multiprocessors // attention.kv_heads),
        "USE_WGMMA": target.hopper and not narrow and size.bit_count() == 1,
        "HOPPER": in_bulk,
        "SLOTS": slots,
        "RESIDENT": resident,
    }
    fill = ceil_div(resident * target.multiprocessors, attention.kv_heads)
    limits = TaskLimits(1 if decoding else _block_rows(size) // group, fill)
    return AttentionTiling("attention", limits, 128, resident, fixed + slots * slot, defines)


def task_limits(
    windows: Sequence[int | None],
    layers: Sequence[Attention],
    kv_type: KvType,
    rows: int,
    decoding: bool,
    target: Target,
) -> dict[int | None, TaskLimits]:
    """For each cache group, by its window. Its layers share their tasks."""
    limits = dict.fromkeys(windows, TaskLimits(rows, 1))
    for layer in layers:
        own = tile_attention(layer, kv_type, rows, decoding, target).limits
        others = limits[layer.window]
        limits[layer.window] = TaskLimits(min(others.rows, own.rows), max(others.fill, own.fill))
    return limits


def _block_rows(head_size: int) -> int:
    """The query rows in a block of src/attention.cu."""
    return 64 if head_size <= _SLICE else 16


def _warp_specialized(attention: Attention, target: Target) -> AttentionTiling:
    size, group = attention.head_size, attention.heads // attention.kv_heads
    warpgroups = _WARPGROUPS[size]
    rows = 64 * warpgroups if size <= 128 else 64
    query_stages = 2 if size <= _SLICE else 1
    fixed = query_stages * 2 * rows * size + 3 * 128 + 256  # with three rings' barriers, and tasks
    stage = _TILE_PAGES * head_page_bytes(min(size, _SLICE), "f16")
    stages = min(8, (target.shared_per_block - fixed) // stage)  # of keys and values together
    defines: dict[str, Define] = {
        "HOPPER": True,
        "WARPGROUPS": warpgroups,
        "QUERY_STAGES": query_stages,
        "TILE_STAGES": stages,
    }
    threads, shared_bytes = 128 * (warpgroups + 1), fixed + stages * stage
    limits = TaskLimits(rows // group, ceil_div(target.multiprocessors, attention.kv_heads))
    return AttentionTiling("attention_prompts", limits, threads, 1, shared_bytes, defines)
