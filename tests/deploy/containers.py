"""Runs containers as local processes, with the commands and variables that they are given.

Each has a loopback address of its own in place of a network, so that ports stay as they are
written, and a folder in place of each volume.
"""

import random
import re
import sysconfig
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from tests.deploy.dockerfiles import image
from tests.deploy.tools import bare_environment, program, started


def loopback():
    return "127." + ".".join(str(random.SystemRandom().randrange(1, 255)) for _ in range(3))


class Containers(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.addresses = defaultdict(loopback)
        self.names = {}
        """The address of each host name."""

    def start(self, name, role, command, arguments, variables, mounts):
        """`role` is an image of ours, or None. `mounts` gives a local folder for each path."""
        command, variables = self.translate(role, command, arguments, variables, mounts)
        if role:
            assert variables["GGUFLEET_HOST"] == "0.0.0.0"
            variables["GGUFLEET_HOST"] = self.addresses[name]
        else:
            command += ["--bind", self.addresses[name]]
        log = self.folder / f"{name}.log"
        return self.enter_context(started(command, log, env=variables, cwd=self.folder))

    def translate(self, role, command, arguments, variables, mounts):
        def local(text):
            for host, address in self.names.items():
                text = re.sub(rf"(?<![\w.-]){re.escape(host)}(?=:\d)", address, text)
            if not text.startswith("/"):
                return text
            # The root file system is read-only, so a path outside the volumes is a mistake.
            [mount] = [mount for mount in mounts if Path(text).is_relative_to(mount)]
            return str(mounts[mount] / Path(text).relative_to(mount))

        if role:
            own = image(role)
            first, *rest = command or own.entrypoint
            first = Path(sysconfig.get_path("scripts"), first)
            variables = own.variables | variables
            del variables["PATH"]
            variables.pop("LD_LIBRARY_PATH", None)
        else:
            first, *rest = command
            first = program(first)
        variables = {name: local(value) for name, value in variables.items()}
        home = {"HOME": "/nonexistent", "OMP_NUM_THREADS": "1"}
        return [first, *map(local, rest + arguments)], bare_environment() | home | variables

    def volume(self, name, files=()):
        folder = self.folder / name
        folder.mkdir(exist_ok=True)
        for path, contents in dict(files).items():
            (folder / path).write_bytes(contents)
        return folder
