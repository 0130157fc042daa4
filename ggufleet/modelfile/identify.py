"""Names the things that get mistaken for a GGUF model."""

from pathlib import Path
from typing import Any

from ggufleet.errors import ModelError

_MAGIC = b"GGUF"
_CONVERT = "give its folder to `ggufleet convert`, or use hf:OWNER/REPO"
_NOT_MODELS = {  # by general.type or general.architecture
    "adapter": "a LoRA adapter",
    "clip": "a vision projector (mmproj)",
    "controlvector": "a control vector",
    "imatrix": "an importance matrix",
    "mmproj": "a vision projector (mmproj)",
}


def check_is_file(path: Path) -> None:
    """Refuses what is no regular file. Call it before `open`, which waits for ever on a pipe."""
    if path.is_file():
        return
    if path.is_dir():
        if found := sorted(path.glob("*.gguf")):
            raise ModelError(f"{path} is a folder; name a file in it, such as {found[0]}")
        if any(path.glob("*.safetensors")):
            raise ModelError(f"{path} is a folder of safetensors; run `ggufleet convert` on it")
        raise ModelError(f"{path} is a folder with no GGUF file; give a GGUF file's path")
    if path.exists():
        raise ModelError(f"{path} is not a regular file; save the model to disk first")
    if path.is_symlink():
        raise ModelError(f"{path} links to {path.readlink()}, which cannot be found; fix the link")
    raise ModelError(f"{path} does not exist; give a GGUF file's path or hf:OWNER/REPO[:QUANT]")


def check_is_download(path: Path, start: bytes) -> None:
    """Refuses, by its first bytes, what a download gone wrong leaves in place of a file."""
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer; run `git lfs pull`, or use hf:OWNER/REPO")
    if text.startswith((b"<!doctype html", b"<html")):
        raise ModelError(
            f"{path} is an HTML page; download from the /resolve/ link, or use hf:OWNER/REPO"
        )


def check_magic(path: Path, start: bytes) -> None:
    """Refuses a file whose first bytes are not GGUF's, or as much of them as it has."""
    check_is_download(path, start)
    if not _MAGIC.startswith(start[: len(_MAGIC)]):
        raise ModelError(f"{path} is {_describe(start)}")


def check_is_model(path: Path, metadata: dict[str, Any]) -> None:
    for key in ("general.type", "general.architecture"):
        if kind := _NOT_MODELS.get(str(metadata.get(key))):
            raise ModelError(f"{path} is {kind}, not a model; give the model's own GGUF file")


def _describe(start: bytes) -> str:
    if start[4:9] == b"\0\0\0\0{":
        return f"a safetensors file, not GGUF; {_CONVERT}"
    if start.startswith(b"PK\x03\x04"):
        return "a zip archive or a PyTorch checkpoint, not GGUF; use the model's GGUF file"
    if start.startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")):
        return "compressed; unpack it first"
    if start.startswith((b"lmgg", b"fmgg", b"tjgg")):
        return "in the GGML format that GGUF replaced; use the model's GGUF file"
    return f"not a GGUF file: it starts with {start[:40]!r}; check the path or download it again"
