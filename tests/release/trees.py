"""Runs Python in one version of the source: today's, or the release's."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

COMMIT = "1dd2d28c7b8833d1789c8062692e0f3f283401f5"
ROOT = Path(__file__).parents[2]
PACKAGE_FOLDERS = ".", "cli", "coordinator", "kernels", "worker"


@dataclass(frozen=True)
class Tree:
    root: Path

    @property
    def variables(self):
        return {"PYTHONPATH": os.pathsep.join(str(self.root / each) for each in PACKAGE_FOLDERS)}

    def python(self, *arguments, input=None, **variables):
        """Returns the program's standard output."""
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("GGUFLEET_", "HF_"))}
        done = subprocess.run(
            [sys.executable, "-P", *map(str, arguments)],
            input=input,
            env=kept | self.variables | variables,
            cwd=self.root,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout
