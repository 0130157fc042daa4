"""Every name, signature, flag, variable, proto field and chart value of the release still holds."""

import ast
import json
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import yaml

from ggufleet.aliases import ALIASES
from tests.deploy.tools import render
from tests.release.trees import PACKAGE_FOLDERS

SERVER_MODULES = [
    f"{role}/ggufleet_{role}/{module}.py"
    for role in ("coordinator", "worker")
    for module in ("server", "settings")
]


def public_names(path):
    """What a module defines or lists in `__all__`, without what it merely imports."""
    names = set()
    for node in ast.parse(path.read_text()).body:
        match node:
            case ast.Assign(targets=[ast.Name(id="__all__")]):
                names.update(ast.literal_eval(node.value))
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                names.add(node.name)
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                names.add(name)
    return sorted(name for name in names if not name.startswith(("_", "GRPC_")))


def broken(old, new):
    """The facts of `old` that `new` does not uphold. It may offer more, and require less."""

    def holds(key):
        if key.endswith(" offers"):
            return set(old[key]) <= set(new[key])
        if key.endswith(" requires"):
            return set(old[key]) >= set(new[key])
        return old[key] == new[key] or old[key] == "defined"

    return {key: (old[key], new.get(key)) for key in old if key not in new or not holds(key)}


@pytest.fixture(scope="module")
def facts(release, today):
    paths = [path.relative_to(release.root) for path in release.root.glob("ggufleet/**/*.py")]
    names = {}
    for path in [*paths, *map(Path, SERVER_MODULES)]:
        parts = path.with_suffix("").parts[path.parts[0] != "ggufleet" :]
        names[".".join(parts).removesuffix(".__init__")] = public_names(release.root / path)
    probe = Path(__file__).with_name("surface.py")
    return [json.loads(tree.python(probe, input=json.dumps(names))) for tree in (release, today)]


def test_names_signatures_and_flags(facts):
    assert broken(*facts) == {}


@pytest.mark.parametrize(
    "key",
    [
        "ggufleet.client:Client.chat(timeout=)",
        "ggufleet.retelling:Retelling.news",
        "ggufleet.asking:Options offers",
        "ggufleet_worker.settings:WorkerSettings.__init__(3)",
        "ggufleet serve --port",
        "ggufleet/v1/inference.proto requires",
    ],
)
def test_a_break_of_each_kind_would_be_seen(facts, key):
    old, _ = facts
    assert list(broken(old, {k: v for k, v in old.items() if k != key})) == [key]


def test_a_changed_default_a_lost_option_and_a_new_requirement_would_be_seen():
    old = {"f(a=)": "1", "f offers": ["a", "b"], "f requires": ["b"]}
    new = {"f(a=)": "2", "f offers": ["a"], "f requires": ["a", "b"]}
    assert broken(old, new).keys() == old.keys()


def test_code_generated_from_the_protos_keeps_its_types(release, today, tmp_path):
    """buf.yaml names FILE, the strictest rules. They also refuse what is the same on the wire."""

    def breaking(protos):
        buf = Path(sysconfig.get_path("scripts"), "buf")
        command = [buf, "breaking", protos, "--against", release.root / "protos"]
        return subprocess.run(command, capture_output=True, text=True)

    done = breaking(today.root / "protos")
    assert done.returncode == 0, done.stdout + done.stderr
    copy = shutil.copytree(today.root / "protos", tmp_path / "protos")
    path = copy / "ggufleet/v1/inference.proto"
    path.write_text(path.read_text().replace("  int32 top_k", "  optional int32 top_k"))
    assert '"top_k"' in breaking(copy).stdout


def test_old_paths_load_nothing_until_used_and_give_todays_objects(today):
    script = """
import importlib, sys
import ggufleet, ggufleet.client
assert not {"grpc", "numpy", "google.protobuf"} & set(sys.modules)
def find(path):
    module, _, name = path.partition(":")
    found = importlib.import_module(module)
    return getattr(found, name) if name else found
assert ggufleet.status.ServerError is ggufleet.ServerError
print(sum(find(old) is find(new) for old, new in ggufleet.aliases.ALIASES.items()))
"""
    assert int(today.python("-c", script)) == len(ALIASES)


def test_variables_that_belong_to_no_flag(release, today):
    def variables(tree):
        patterns = (f"{folder}/ggufleet*/**/*.py" for folder in PACKAGE_FOLDERS)
        sources = (path.read_text() for each in patterns for path in tree.root.glob(each))
        return {name for text in sources for name in re.findall(r'"(GGUFLEET_\w+)"', text)}

    assert "GGUFLEET_KERNEL_CACHE" in variables(release)
    assert variables(release) <= variables(today)


def test_documented_metrics(release, today):
    """This covers the GPU's too, which no server in these tests has."""
    old, new = (
        set(re.findall(r"^\| `(\w+)", (tree.root / "docs/metrics.md").read_text(), re.MULTILINE))
        for tree in (release, today)
    )
    assert len(old) > 20
    assert old <= new


def test_chart_values_keep_their_defaults(release, today):
    def leaves(value, path=""):
        if isinstance(value, dict) and value:
            return {k: v for key in value for k, v in leaves(value[key], f"{path}.{key}").items()}
        return {path: value}

    old, new = (
        leaves(yaml.safe_load((tree.root / "helm/values.yaml").read_text()))
        for tree in (release, today)
    )
    assert broken(old, new) == {}


def test_the_chart_takes_the_releases_values_and_keeps_its_selectors_and_autoscalers(release):
    """Kubernetes refuses an upgrade that changes a Deployment's selector."""
    values = "--values", release.root / "tests/deploy/everything.yaml"
    old, new = render(*values, chart=release.root / "helm"), render(*values)
    assert old.keys() <= new.keys()
    for key, each in old.items():
        assert each.get("spec", {}).get("selector") == new[key].get("spec", {}).get("selector")
    autoscalers = [key for key, each in old.items() if each["kind"] == "HorizontalPodAutoscaler"]
    assert autoscalers
    assert [new[key]["spec"] for key in autoscalers] == [old[key]["spec"] for key in autoscalers]


def test_the_chart_renders_with_only_the_releases_defaults(release, today, tmp_path):
    """That is what `helm upgrade --reuse-values` gives it."""
    chart = shutil.copytree(today.root / "helm", tmp_path / "chart")
    shutil.copy(release.root / "helm/values.yaml", chart)
    reused, fresh = render(chart=chart, existingSecret="kept"), render(existingSecret="kept")
    assert reused == fresh


def test_the_workflow_fetches_the_history(today):
    workflow = yaml.safe_load((today.root / ".github/workflows/ci.yml").read_text())
    assert workflow["jobs"]["checks"]["steps"][0]["with"]["fetch-depth"] == 0
