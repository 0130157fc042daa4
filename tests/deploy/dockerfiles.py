"""Reads the project's Dockerfiles, and builds them where no container engine runs."""

import json
import os
import shlex
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

from tests.deploy.tools import ROOT

_PATH = "/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"


def instructions(role):
    text = (ROOT / role / "Dockerfile").read_text().replace("\\\n", " ")
    return [line.split(maxsplit=1) for line in text.splitlines() if line and line[0] != "#"]


@dataclass
class Stage:
    """What a stage's instructions have set so far."""

    variables: dict = field(default_factory=lambda: {"PATH": _PATH})
    folder: str = "/"
    user: str = "0"
    entrypoint: list = field(default_factory=list)
    ports: list = field(default_factory=list)

    def follow(self, verb, rest):
        match verb:
            case "ENV" | "ARG":
                pairs = shlex.split(Template(rest).substitute(self.variables))
                self.variables |= dict(pair.split("=", 1) for pair in pairs)
            case "WORKDIR":
                self.folder = rest
            case "USER":
                self.user = rest
            case "ENTRYPOINT":
                self.entrypoint = json.loads(rest)
            case "EXPOSE":
                self.ports = list(map(int, rest.split()))
            case _:
                assert verb in ("RUN", "COPY"), f"{verb} is not understood"


def image(role):
    """The last stage's settings."""
    for verb, rest in instructions(role):
        if verb == "FROM":
            stage = Stage()
        else:
            stage.follow(verb, rest)
    return stage


def chrooted(root, stage, command):
    """The command line that runs `command` as the stage would. Its mounts end with it."""
    mount = 'mount --rbind /proc "$0/proc" && mount --rbind /dev "$0/dev" && exec "$@"'
    # How this machine reaches its package indexes is no part of an image, but a build needs it.
    lent = {name: os.environ[name] for name in ("PIP_CERT", "PIP_INDEX_URL") if name in os.environ}
    variables = [f"{name}={value}" for name, value in (lent | stage.variables).items()]
    enter = "chroot", f"--userspec={stage.user}:{stage.user}", root
    inside = "env", "-i", f"--chdir={stage.folder}", *variables
    return ["unshare", "--mount", "sh", "-c", mount, root, *enter, *inside, *map(str, command)]


def build(role, base, folder):
    """Follow the Dockerfile in copies of the root file system `base`. Gives the last copy."""
    context, roots = _context(folder / "context"), {}
    for verb, rest in instructions(role):
        if verb == "FROM":
            stage, root = Stage(), folder / f"stage-{len(roots)}"
            roots[rest.split()[-1]] = root
            subprocess.run(["cp", "-a", base, root], check=True)
            continue
        stage.follow(verb, rest)
        here = root / stage.folder.lstrip("/")
        here.mkdir(exist_ok=True)
        if verb == "RUN":
            subprocess.run(chrooted(root, stage, ["sh", "-c", rest]), check=True)
        elif verb == "COPY":
            *sources, target = rest.split()
            origin = roots[sources.pop(0)[7:]] if sources[0].startswith("--from=") else context
            for source in sources:
                into = root / target[1:] if target.startswith("/") else here / target
                _copy(origin / source.lstrip("/"), into)
    return root


def _context(folder):
    """What .dockerignore lets through."""
    lines = (ROOT / ".dockerignore").read_text().split("\n")
    assert "*" in lines
    for path in (Path(line[1:]) for line in lines if line.startswith("!")):
        _copy(ROOT / path, folder / (path if (ROOT / path).is_dir() else path.parent))
    return folder


def _copy(source, into):
    """Like COPY: a folder's contents, or a file."""
    into.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, into, symlinks=True, dirs_exist_ok=True)
    else:
        shutil.copy(source, into)
