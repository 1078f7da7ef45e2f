"""A server that comes back at the same address, which is what a tab's storage is kept under."""

import contextlib
from unittest import mock

from tests.explorer.study import LAYER
from tests.launch import free_port
from tests.serving import servers


class Restartable:
    def __init__(self, models, logs):
        self._models, self._logs, self._port = models, logs, free_port()
        self._stack, self._server, self.choice = contextlib.ExitStack(), None, None

    def running_with(self, av="av", ar="ar", layer=LAYER):
        """Start it, unless it is running with these."""
        return self._server if self.choice == (av, ar, layer) else self.restart(av, ar, layer)

    def restart(self, av="av", ar="ar", layer=LAYER, *, release=None):
        """`release` is a folder of other code to run."""
        self.close()
        env = release and {"PYTHONPATH": str(release), "PYTHONSAFEPATH": "1"}
        flags = [f"--reconstructor={self._models / ar}", f"--nla-extract-layer={layer}"]
        arguments = ["explore", self._models / av, *flags, "--nla-fp32"]
        with mock.patch.object(servers, "free_port", return_value=self._port):
            running = servers.running(self._logs, *arguments, env=env, cold=bool(release))
            self._server = self._stack.enter_context(running)
        self.choice = None if release else (av, ar, layer)
        return self._server

    def close(self):
        self._stack.close()
        server, self._server, self.choice = self._server, None, None
        if server:
            server.assert_stopped_cleanly()
            assert "Traceback" not in server.output
