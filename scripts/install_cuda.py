"""Install the checkout's cuda or cuda12 extra, whichever suits this machine's NVIDIA driver.

PyCUDA comes only as source. Left to pip, it needs a CUDA toolkit with nvcc on PATH. Here it is
built against the headers in NVIDIA's wheels and the driver's own library instead, so a C++ compiler
is enough. A machine with no GPU gets nothing.
"""

import argparse
import ctypes
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parent.parent
EXTRAS = {12: "cuda12", 13: "cuda"}
HEADERS = {12: "cuda-toolkit[cudart,profiler]==12.8.*", 13: "cuda-toolkit[cudart,profiler]==13.0.*"}


def find_driver() -> str | None:
    """The path of the driver's library, if it sees a GPU."""
    try:
        if ctypes.CDLL("libcuda.so.1").cuInit(0) != 0:
            return None
    except OSError:
        return None
    mapped = Path("/proc/self/maps").read_text().split()
    return next(word for word in mapped if "/libcuda.so" in word)


def driver_major() -> int:
    """The newest major release of CUDA that the driver supports."""
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def give_up(reason: str) -> NoReturn:
    sys.exit(f"PyCUDA, which a GPU needs, cannot be built: {reason}.")


def pip(*arguments: str | Path) -> None:
    command = [sys.executable, "-m", "pip", "--quiet", *arguments]
    done = subprocess.run(command, capture_output=True)  # Even a good build warns for pages.
    if done.returncode:
        sys.stderr.buffer.write(done.stderr)
        give_up(f"`pip {arguments[0]}` failed, for the reason above")


def build_pycuda(requirement: str, major: int, driver: str | None, folder: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or sysconfig.get_config_var("CXX"))[0]
    if not shutil.which(compiler):
        give_up(f"there is no C++ compiler; install {compiler}")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        give_up("Python's headers are missing; install python3-dev or the like")
    link_flags = []
    if driver is None:
        # An empty library will do: --no-as-needed records its name, and the real one is loaded.
        driver = str(folder / "libcuda.so.1")
        subprocess.run([compiler, "-shared", "-xc", os.devnull, "-o", driver], check=True)
        link_flags = [f"-L{folder}", "-Wl,--no-as-needed", "-l:libcuda.so.1"]
    print("Building PyCUDA, which takes a few minutes, once.", file=sys.stderr)
    pip("install", "--target", folder / "wheels", HEADERS[major])
    for headers in folder.glob("wheels/nvidia/*/include"):  # CUDA 12 has a folder for each wheel.
        shutil.copytree(headers, folder / "toolkit/include", dirs_exist_ok=True)
    pip("download", "--no-deps", "--no-binary", "pycuda", "--dest", folder, requirement)
    subprocess.run(["tar", "-xzf", next(folder.glob("pycuda-*.tar.gz"))], cwd=folder, check=True)
    [source] = folder.glob("pycuda-*/")
    settings = {
        "CUDA_ROOT": str(folder / "toolkit"),
        "CUDA_ENABLE_CURAND": False,
        "CUDADRV_LIB_DIR": [os.path.dirname(driver)],
        "CUDADRV_LIBNAME": [f":{os.path.basename(driver)}"],
        "LDFLAGS": link_flags,
    }
    lines = [f"{name} = {value!r}\n" for name, value in settings.items()]
    (source / "siteconf.py").write_text("".join(lines))
    pip("install", source)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without-gpu", action="store_true", help="build for another machine")
    parser.add_argument("--cuda", type=int, choices=EXTRAS, help="default: the driver's, or 13")
    args, driver = parser.parse_args(), find_driver()
    if importlib.util.find_spec("pycuda") or not (driver or args.without_gpu):
        return
    major = args.cuda or (min(driver_major(), max(EXTRAS)) if driver else max(EXTRAS))
    if major not in EXTRAS:
        give_up(f"the NVIDIA driver supports only CUDA {major}; update it to 535 or later")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extra: list[str] = project["optional-dependencies"][EXTRAS[major]]
    [pycuda] = [requirement for requirement in extra if requirement.startswith("pycuda")]
    pip("install", *(requirement for requirement in extra if requirement != pycuda))
    with tempfile.TemporaryDirectory() as folder:
        build_pycuda(pycuda, major, driver, Path(folder))


if __name__ == "__main__":
    main()
