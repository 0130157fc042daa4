import subprocess

import pytest

from tests.release.trees import COMMIT, ROOT, Tree


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The released source, taken from git's history."""
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        shallow = ["git", "rev-parse", "--is-shallow-repository"]
        whole = subprocess.run(shallow, cwd=ROOT, capture_output=True).stdout == b"false\n"
        (pytest.fail if whole else pytest.skip)(f"git has no {COMMIT}; fetch the whole history")
    tree = Tree(tmp_path_factory.mktemp("release"))
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tree.root, check=True)
    where = tree.python("-c", "import ggufleet_worker as w; print(w.__file__)")
    assert where.startswith(str(tree.root))
    return tree


@pytest.fixture(scope="session")
def today():
    return Tree(ROOT)
