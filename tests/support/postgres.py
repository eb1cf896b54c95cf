"""A throwaway PostgreSQL server with pgvector, on loopback.

Import both fixtures into a test module, and ask for `postgres_url`, a fresh database:

    from postgres import postgres_server, postgres_url  # noqa: F401

The programs are looked for on PATH. One way to get them:

    micromamba create -p ./pg -c conda-forge postgresql pgvector
    apt-get install pgbouncer

`pooled_url` is the same database, through PgBouncer in transaction mode.
"""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

PASSWORD = "throwaway-password"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class PostgresServer:
    def __init__(self, programs, max_connections=300):
        self.programs, self.port = programs, free_port()
        # PostgreSQL refuses to run as root, and no other user can enter pytest's own folders.
        self.owner = "nobody" if hasattr(os, "geteuid") and os.geteuid() == 0 else None
        self.folder = Path(tempfile.mkdtemp(prefix="plainloop-postgres-"))
        (self.folder / "password").write_text(PASSWORD, "utf-8")
        if self.owner:
            for path in (self.folder, self.folder / "password"):
                shutil.chown(path, self.owner)
        access = "--username=postgres", "--pwfile=password", "--auth=password"
        self._run("initdb", "-D", "data", "--no-sync", "--no-locale", "--encoding=UTF8", *access)
        with (self.folder / "data" / "postgresql.conf").open("a", encoding="utf-8") as settings:
            settings.write(f"port = {self.port}\nlisten_addresses = '127.0.0.1'\n")
            settings.write("unix_socket_directories = ''\nfsync = off\n")
            settings.write(f"max_connections = {max_connections}\n")

    def start(self):
        self._run("pg_ctl", "-D", "data", "-l", "log", "--wait", "start")

    def stop(self, mode="fast"):
        """Stop the server, if it runs. Mode "immediate" is a crash."""
        if (self.folder / "data" / "postmaster.pid").exists():
            self._run("pg_ctl", "-D", "data", "-m", mode, "--wait", "stop")

    def restart(self, mode="fast"):
        """Drop every connection, and come back at the same address."""
        self.stop(mode)
        self.start()

    def url(self, database="postgres"):
        return f"postgresql://postgres:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def sql(self, statement, url=None):
        """Return what psql prints: a row a line, with | between the columns."""
        return self._run("psql", "-XAtq", "-c", statement, url or self.url()).strip()

    def load(self, dump, url):
        script = dump.read_text("utf-8")  # the server's user may not be able to read the file
        self._run("psql", "-Xq", "--set=ON_ERROR_STOP=1", url, given=script)

    def new_database(self):
        name = f"test_{secrets.token_hex(6)}"
        self.sql(f"CREATE DATABASE {name}")
        return self.url(name)

    def _run(self, program, *arguments, given=None):
        done = subprocess.run(
            [self.programs / program, *arguments],
            cwd=self.folder,
            user=self.owner,
            input=given,
            capture_output=True,
            encoding="utf-8",
        )
        assert done.returncode == 0, f"{program} failed: {done.stdout}{done.stderr}"
        return done.stdout


def find_pgbouncer():
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


class Pooler:
    """PgBouncer in transaction mode. It gives each transaction the session after the last one's."""

    def __init__(self, server, pool_size=20):
        self.server, self.port = server, free_port()
        users = server.folder / "users.txt"
        users.write_text(f'"postgres" "{PASSWORD}"\n', "utf-8")
        settings = server.folder / f"pgbouncer-{self.port}.ini"
        settings.write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port}\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = {users}\npool_mode = transaction\n"
            f"default_pool_size = {pool_size}\nmax_client_conn = 1000\n"
            "server_round_robin = 1\nserver_login_retry = 1\n",
            "utf-8",
        )
        with settings.with_suffix(".log").open("wb") as log:
            command = [find_pgbouncer(), settings]
            self.process = subprocess.Popen(command, user=server.owner, stderr=log)
        while b"process up" not in (said := settings.with_suffix(".log").read_bytes()):
            assert self.process.poll() is None, said
            time.sleep(0.01)

    def url_for(self, url):
        return url.replace(f":{self.server.port}/", f":{self.port}/")

    def close(self):
        self.process.kill()
        self.process.wait()


_running = []  # each module that imports the fixture gets its own copy, and they share one server


@pytest.fixture(scope="session")
def postgres_server():
    if _running:
        yield _running[0]
        return
    pytest.importorskip("asyncpg", reason='the "postgres" extra is not installed')
    if not (initdb := shutil.which("initdb")):
        pytest.skip("PostgreSQL's initdb is not on PATH: see tests/support/postgres.py")
    server = PostgresServer(Path(initdb).resolve().parent)
    try:
        server.start()
        if not server.sql("SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"):
            pytest.skip("this PostgreSQL has no pgvector: see tests/support/postgres.py")
        _running.append(server)
        yield server
    finally:
        _running.clear()
        server.stop("immediate")
        shutil.rmtree(server.folder)


@pytest.fixture
def postgres_url(postgres_server):
    return postgres_server.new_database()


@pytest.fixture
def pooled_url(postgres_server, postgres_url):
    if not find_pgbouncer():
        pytest.skip("pgbouncer is not installed: see tests/support/postgres.py")
    pooler = Pooler(postgres_server, pool_size=4)
    yield pooler.url_for(postgres_url)
    pooler.close()
