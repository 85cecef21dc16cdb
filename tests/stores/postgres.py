"""A throwaway PostgreSQL. Import the `postgres` and `postgres_url` fixtures into a conftest.py."""

import itertools
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

PASSWORD = "test-only-password"


def find_binaries():
    on_path = shutil.which("initdb")
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    found = Path(on_path).resolve() if on_path else debian[-1] if debian else None
    return found and found.parent


class Postgres:
    def __init__(self, binaries, folder):
        self._binaries, self._folder = binaries, folder
        self._numbers = itertools.count()
        self._account = {}
        self.running = False
        (folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:  # the server refuses to run as root
            nobody = pwd.getpwnam("nobody")
            self._account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in folder, folder / "password":
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        options = "--username=repertory --pwfile=password --auth=password --no-sync --no-locale -E UTF8"
        self._run("initdb", *options.split())
        with (folder / "data/postgresql.conf").open("a") as settings:
            settings.write(f"port = {self.port}\nlisten_addresses = '127.0.0.1'\n")
            settings.write("unix_socket_directories = ''\nshared_buffers = 32MB\n")

    def start(self):
        if not self.running:
            self._run("pg_ctl", "start", "--wait", "--log=log")
            self.running = True

    def stop(self, mode="fast"):
        """The mode `immediate` is a crash."""
        if self.running:
            self._run("pg_ctl", "stop", "--wait", f"--mode={mode}")
            self.running = False

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def url(self, database):
        return f"postgresql://repertory:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_url(self):
        """Of an empty schema. A database is hundreds of files, which every crash recovery would sync."""
        self.start()
        name = f"test_{next(self._numbers)}"
        self.execute(f"CREATE SCHEMA {name}")
        return f"{self.url('postgres')}?options=-csearch_path%3D{name}"

    def execute(self, statement, url=None):
        import psycopg

        with psycopg.connect(url or self.url("postgres"), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def _run(self, program, *arguments):
        command = [self._binaries / program, "--pgdata=data", *arguments]
        done = subprocess.run(command, cwd=self._folder, capture_output=True, text=True, **self._account)
        if done.returncode:
            log = self._folder / "log"
            pytest.fail(f"{program} failed:\n{done.stderr}\n{log.read_text() if log.exists() else ''}")


@pytest.fixture(scope="session")
def postgres():
    binaries = find_binaries()
    if not binaries:
        refuse = pytest.fail if os.environ.get("REPERTORY_REQUIRE_SERVICES") == "1" else pytest.skip
        refuse("PostgreSQL is not installed: no initdb on PATH or in /usr/lib/postgresql/*/bin")
    # Not under pytest's own folder, which another user cannot enter.
    with tempfile.TemporaryDirectory(prefix="repertory-postgres-") as folder:
        server = Postgres(binaries, Path(folder))
        try:
            server.start()
            yield server
        finally:
            server.stop("immediate")


@pytest.fixture
def postgres_url(postgres):
    return postgres.new_url()
