"""Regenerate ggufleet/v1 from protos/, or with --check fail if it is stale."""

import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STUBS = Path("ggufleet/v1")

VERSION_CHECKS = re.compile(
    rb"^from google.protobuf import runtime_version .*?\n"
    rb"|^_runtime_version.ValidateProtobufRuntimeVersion\(.*?^\)\n"
    rb"|^import warnings\n"
    rb"|^GRPC_GENERATED_VERSION = .*?^    \)\n",
    re.MULTILINE | re.DOTALL,
)
"""The generators make stubs refuse any runtime older than themselves, although these use nothing
new. Without the checks, the client works in a service that pins an older grpcio or protobuf.
tests/cli/test_client_package.py runs it on the oldest that client/pyproject.toml allows."""


def generate() -> dict[str, bytes]:
    plugins = Path(sysconfig.get_path("scripts"))
    with tempfile.TemporaryDirectory() as out:
        command = [
            *(sys.executable, "-m", "grpc_tools.protoc", "-I."),
            *(f"--plugin={plugins / f'protoc-gen-{name}'}" for name in ("mypy", "mypy_grpc")),
            *(f"--{name}_out={out}" for name in ("python", "grpc_python")),
            *(f"--{name}_out=quiet:{out}" for name in ("mypy", "mypy_grpc")),
            *sorted(str(STUBS / path.name) for path in (ROOT / "protos" / STUBS).glob("*.proto")),
        ]
        subprocess.run(command, cwd=ROOT / "protos", check=True)
        paths = (out / STUBS).iterdir()
        return {path.name: VERSION_CHECKS.sub(b"", path.read_bytes()) for path in paths}


def main() -> None:
    fresh = generate()
    present = {path.name: path.read_bytes() for path in (ROOT / STUBS).glob("*_pb2*")}
    stale = sorted(name for name in fresh | present if fresh.get(name) != present.get(name))
    if stale and "--check" in sys.argv:
        sys.exit(f"stale stubs: {', '.join(stale)}; run `make stubs`")
    for name in stale:
        if name in fresh:
            (ROOT / STUBS / name).write_bytes(fresh[name])
        else:
            (ROOT / STUBS / name).unlink()


if __name__ == "__main__":
    main()
