"""The two kinds of store, with what tests do to them from outside."""

import contextlib
import os
import shutil
import signal
import sqlite3
import subprocess

import pytest
import redis

from tests.coordinator.processes import eventually, free_port

PASSWORD = "open/sesame"


def freeze(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


class SqliteFile:
    def __init__(self, folder):
        self.path = folder / "new folder" / "sessions.db"
        self.location = str(self.path)

    def connect(self):
        return contextlib.closing(sqlite3.connect(self.path, timeout=20, isolation_level=None))

    def lists(self):
        """All that it holds, expired or not."""
        lists = {}
        with self.connect() as db:
            for key, entry in db.execute("SELECT key, entry FROM entries ORDER BY place"):
                lists.setdefault(key, []).append(entry)
        return lists

    def set_entry(self, key, place, entry):
        with self.connect() as db:
            db.execute("UPDATE entries SET entry=? WHERE key=? AND place=?", [entry, key, place])

    @contextlib.contextmanager
    def outage(self):
        """No write gets an answer."""
        with self.connect() as db:
            db.execute("BEGIN EXCLUSIVE")
            yield

    def crash(self):
        """It has no process but the coordinators."""

    def stop(self):
        pass


class ValkeyServer:
    PREFIX = "ggufleet:session:"

    def __init__(self, folder):
        self._program = shutil.which("valkey-server") or shutil.which("redis-server")
        if not self._program:
            pytest.skip("neither valkey-server nor redis-server is on PATH")
        self._folder, self.port = folder, free_port()
        self.location = f"valkey://:{PASSWORD.replace('/', '%2F')}@127.0.0.1:{self.port}/2"
        self.client = redis.Redis("127.0.0.1", self.port, 2, PASSWORD, retry=None)
        self.start()

    def start(self):
        settings = {
            "bind": "127.0.0.1",
            "port": self.port,
            "dir": self._folder,
            "requirepass": PASSWORD,
            "appendonly": "yes",
            "appendfsync": "always",
            "logfile": "log",
        }
        flags = [str(word) for name, value in settings.items() for word in (f"--{name}", value)]
        self._process = subprocess.Popen([self._program, *flags])
        eventually(self._answers)

    def _answers(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()

    def lists(self):
        """All that it holds, but for what has expired."""
        keys = [key.decode() for key in self.client.keys(self.PREFIX + "*")]
        return {key.removeprefix(self.PREFIX): self.client.lrange(key, 0, -1) for key in keys}

    def set_entry(self, key, place, entry):
        self.client.lset(self.PREFIX + key, place, entry)

    @contextlib.contextmanager
    def outage(self):
        freeze(self._process)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def crash(self):
        self.stop()
        self.start()

    def stop(self):
        self.client.close()
        self._process.kill()
        self._process.wait()
