"""llama.cpp's server, in a child process that lasts as long as this one.

In this process it would take over Ctrl-C, write to our stderr, and end a run when it aborts.
This file is also the child's script, so it imports nothing of plainloop.
"""

import atexit
import http.client
import json
import os
import secrets
import signal
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path
from typing import Any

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
        self.url = self._start(file, window)
        properties = self._properties()
        # It is less than we asked for if the model was trained on less.
        self.window: int = min(window, properties["default_generation_settings"]["n_ctx"])
        abilities = properties["chat_template_caps"]
        self.takes_tools: bool = abilities["supports_tools"] and abilities["supports_tool_calls"]
        # The server does not name the architecture, but this model's template names the model.
        self.is_smollm3 = self.takes_tools and "SmolLM" in properties["chat_template"]

    @property
    def alive(self) -> bool:
        """Tell whether the child process still runs."""
        return self._child.poll() is None

    def _start(self, file: Path, window: int) -> str:
        """Hand the child its settings, and return its address once it listens."""
        assert self._child.stdin and self._child.stdout
        # Not on the command line, which other users can read.
        self._child.stdin.write(json.dumps([str(file), window, self.key]).encode() + b"\n")
        complaints = []
        for raw in self._child.stdout:
            line = raw.decode(errors="replace").strip()
            if line.startswith(READY):
                return line.removeprefix(READY)
            if "error" in line.lower():
                complaints.append(line.rpartition(" E ")[2])  # without the log's time and level
        status = self._child.wait()
        raise RuntimeError(complaints[0] if complaints else f"exit status {status}")

    def _properties(self) -> Any:
        with closing(http.client.HTTPConnection(self.url.removeprefix("http://"))) as connection:
            connection.request("GET", "/props", headers={"Authorization": f"Bearer {self.key}"})
            return json.load(connection.getresponse())

    def _stop(self) -> None:
        with self._child:
            self._child.kill()


def _serve() -> None:
    """Run the server in the child process, until the parent ends."""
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
        params.hostnames = ["127.0.0.1"]
        params.api_keys = [key]
        params.ui = False
        if threads := os.environ.get("LLAMA_ARG_THREADS"):  # llama.cpp's own name for it
            params.cpuparams.n_threads = params.cpuparams_batch.n_threads = int(threads)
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
