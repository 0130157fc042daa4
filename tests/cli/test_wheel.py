"""What is shipped, away from the checkout."""

import re
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib.metadata import PathDistribution, packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.cli.command import ggufleet

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    [path] = folder.iterdir()
    with zipfile.ZipFile(path) as archive:
        yield archive


def test_it_holds_every_kernel_source(wheel):
    sources = {str(path.relative_to(ROOT / "kernels")) for path in ROOT.glob("kernels/**/*.cu*")}
    assert any(source.endswith(".cu") for source in sources)
    assert sources <= set(wheel.namelist())


def test_it_declares_all_that_it_imports(wheel):
    [info] = [path for path in zipfile.Path(wheel).iterdir() if path.name.endswith(".dist-info")]
    requirements = PathDistribution(info).requires
    providers = packages_distributions() | {"pycuda": ["pycuda"]}
    extras = {"ggufleet_kernels/cuda/": "cuda", "ggufleet_coordinator/api/tracing.py": "tracing"}
    for name in wheel.namelist():
        if name.endswith(".py"):
            extra = next((extras[path] for path in extras if name.startswith(path)), "")
            declared = {
                each.name
                for each in map(Requirement, requirements)
                if not each.marker or each.marker.evaluate({"extra": extra})
            }
            statement = r"^ *(?:import (\w+)[\w.]*(?: as \w+)?$|from (\w+)[\w.]* import )"
            for match in re.findall(statement, wheel.read(name).decode(), re.MULTILINE):
                module = "".join(match)
                if module not in sys.stdlib_module_names and not module.startswith("ggufleet"):
                    sources = {each.lower().replace("_", "-") for each in providers[module]}
                    assert sources & declared, f"{name} imports {module}"


def test_it_answers_once_installed(wheel, endless_model, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv/bin/python"
    install = "install", "--no-deps", "--no-index", "--no-compile", wheel.filename
    subprocess.run([sys.executable, "-m", "pip", "--python", python, *install], check=True)
    # This lends it our dependencies, but not the .pth file among them that leads to the checkout.
    [packages] = tmp_path.glob("venv/lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    (tmp_path / "grpc.py").write_text("raise SystemExit('the working folder was imported from')")

    where, _ = ggufleet("-Pc", "import ggufleet_worker as w; print(w.__file__)", command=python)
    assert where.startswith(str(packages))
    arguments = "run", endless_model, "-p", "Q", "--max-tokens", 4
    out, _ = ggufleet(*arguments, command=python.with_name("ggufleet"), cwd=tmp_path)
    assert out.strip().isalpha()
