"""A server that comes back at the same address, which is what a tab's storage is kept under."""

import contextlib
from typing import NamedTuple
from unittest import mock

from tests.explorer.study import LAYER
from tests.launch import free_port
from tests.serving import servers


class Choice(NamedTuple):
    av: str = "av"
    ar: str = "ar"
    layer: int = LAYER
    scan: str | None = None
    release: object = None
    """A folder of other code to run."""


class Restartable:
    def __init__(self, models, logs):
        self._models, self._logs, self._port = models, logs, free_port()
        self._stack, self._server, self.choice = contextlib.ExitStack(), None, None

    def running_with(self, *args, **kwargs):
        """Restart it, unless it is running with this `Choice`."""
        if (choice := Choice(*args, **kwargs)) != self.choice:
            self.close()
            self._server, self.choice = self._start(*choice), choice
        return self._server

    def close(self):
        self._stack.close()
        server, self._server, self.choice = self._server, None, None
        if server:
            server.assert_stopped_cleanly()
            assert "Traceback" not in server.output

    def _start(self, av, ar, layer, scan, release):
        flags = [f"--reconstructor={self._models / ar}", f"--nla-extract-layer={layer}"]
        flags += [f"--scan={self._models / scan}"] if scan else []
        arguments = ["explore", self._models / av, *flags, "--nla-fp32"]
        env = release and {"PYTHONPATH": str(release), "PYTHONSAFEPATH": "1"}
        with mock.patch.object(servers, "free_port", return_value=self._port):
            running = servers.running(self._logs, *arguments, env=env, cold=bool(release))
            return self._stack.enter_context(running)
