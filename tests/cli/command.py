"""Runs the installed command, as a user would."""

import os
import re
import subprocess
import sysconfig
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.coordinator.processes import eventually, scrape, total

COMMAND = Path(sysconfig.get_path("scripts"), "ggufleet")
LISTENS = r"listens on ([^\s,]+)(?:, with metrics at http://(\S+)/metrics)?"


def environment(**variables):
    inherited = {name: v for name, v in os.environ.items() if not name.startswith("GGUFLEET_")}
    return inherited | {"GGUFLEET_DEVICE": "cpu", "OMP_NUM_THREADS": "1"} | variables


def ggufleet(*arguments, input=b"", status=0, command=COMMAND, cwd=None, **variables):
    """Its stdout and stderr, once it has ended with `status`."""
    done = subprocess.run(
        [command, *map(str, arguments)],
        input=input,
        capture_output=True,
        env=environment(**variables),
        cwd=cwd,
        timeout=120,
    )
    out, err = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == status, err
    assert "Traceback" not in err
    return out, err


class Running:
    def __init__(self, process, log):
        self.process = process
        self._log = log

    def log(self):
        return os.pread(self._log.fileno(), 2**20, 0).decode()

    def logged(self, pattern, times=1):
        """Waits for that many matches, and gives the last of them."""

        def found():
            ended = self.process.poll() is not None
            enough = len(re.findall(pattern, self.log())) >= times
            assert enough or not ended, self.log()
            return enough

        eventually(found, 60)
        return re.findall(pattern, self.log())[times - 1]

    def ready(self):
        """Its gRPC and HTTP addresses."""
        return self.logged(f"ready: {LISTENS}")

    def worker(self, index, life=1):
        """A worker's process, and its gRPC and HTTP addresses."""
        pid, *addresses = self.logged(rf"worker {index} \(pid (\d+)\) {LISTENS}", life)
        return psutil.Process(int(pid)), *addresses

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def type(self, line):
        self.process.stdin.write(f"{line}\n".encode())


@contextmanager
def running(*arguments, **variables):
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            [COMMAND, *map(str, arguments)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=environment(**variables),
            start_new_session=True,
        ) as process,
    ):
        try:
            yield Running(process, log)
        finally:
            process.kill()


def gone(processes):
    """An orphan that has exited stays a zombie where nothing adopts it."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def metric(address, name):
    return total(scrape(address), name)
