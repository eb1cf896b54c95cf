"""llama.cpp's server, in a child process that lasts as long as this one.

In this process it would take over Ctrl-C, write to our stderr, and end a run when it aborts.
This file is also the child's script, so it imports nothing of plainloop.
"""

import atexit
import json
import os
import secrets
import signal
import subprocess
import sys
import threading
from pathlib import Path

READY = "listening at "


class Engine:
    """A loaded model behind a loopback address and a random key."""

    def __init__(self, file: Path, window: int) -> None:
        """Block until the model is loaded, or raise RuntimeError with llama.cpp's complaint."""
        self.key = secrets.token_urlsafe(32)
        self._child = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            # Threads that spin while they wait make a busy machine many times slower.
            env={"GOMP_SPINCOUNT": "10000", **os.environ},
        )
        atexit.register(self._stop)
        assert self._child.stdin and self._child.stdout
        # Not on the command line, which other users can read.
        self._child.stdin.write(json.dumps([str(file), window, self.key]).encode() + b"\n")
        said = []
        for raw in self._child.stdout:
            line = raw.decode(errors="replace").strip()
            if line.startswith(READY):
                self.url = line.removeprefix(READY)
                return
            said.append(line)
        complaints = [line for line in said if "error" in line.lower()]
        raise RuntimeError(complaints[0] if complaints else f"exit status {self._child.wait()}")

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def _stop(self) -> None:
        with self._child:
            self._child.kill()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to interpret
    file, window, key = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent).start()
    try:
        import xllamacpp

        params = xllamacpp.CommonParams()
        params.model.path = file
        params.n_ctx = window
        params.n_batch = 256  # a cancelled request is noticed between batches
        params.cache_ram_mib = 1024  # for the prompts of other conversations
        params.hostnames, params.api_keys, params.ui = ["127.0.0.1"], [key], False
        params.verbosity = 1  # errors
        server = xllamacpp.Server(params)
    except Exception as error:
        print(f"error: {error}", flush=True)
        os._exit(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # llama.cpp has put in its own handler
    print(f"\n{READY}{server.listening_address}", flush=True)
    for stream in (1, 2):  # nobody reads on, and a full pipe would block the server
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    threading.Event().wait()


def _exit_with_parent() -> None:
    sys.stdin.read()  # the pipe closes however the parent ends
    os._exit(0)


if __name__ == "__main__":
    _serve()
