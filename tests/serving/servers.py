"""Real servers on loopback."""

import contextlib
import http.client
import ssl
import subprocess
import time
from pathlib import Path

import httpx
import psutil

from tests.launch import environment, free_port, interpreter, torchrun_arguments

TLS = ssl.create_default_context()  # never used, but each client would be slow to make its own


class Server:
    def __init__(self, process, port, log):
        self.process, self.url, self._log = process, f"http://127.0.0.1:{port}", log

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def processes(self):
        root = psutil.Process(self.process.pid)
        family = [root, *root.children(recursive=True)]
        return family + [p for p in psutil.process_iter() if p not in family and self._logs(p)]

    def _logs(self, process):
        """A warm rank is the fork server's child, and is known by its output."""
        with contextlib.suppress(OSError):
            return Path(f"/proc/{process.pid}/fd/1").samefile(self._log)

    def openai(self, api_key="none"):
        import openai

        options = {"max_retries": 0, "http_client": openai.DefaultHttpxClient(verify=TLS)}
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, **options)

    def post(self, route="completions", **request):
        return httpx.post(f"{self.url}/v1/{route}", timeout=600, verify=TLS, **request)

    def connect(self, timeout=900):
        return http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=timeout)

    def statuses_with_a_late_body(self, route):
        """Post to `route` with the body well after the headers, then reuse the connection."""

        def late_body():
            time.sleep(0.5)
            yield b"{}"

        connection, statuses = self.connect(), []
        for request in [("POST", route, late_body()), ("GET", "/health")]:
            connection.request(*request)
            with connection.getresponse() as response:
                response.read()
                statuses.append(response.status)
        return statuses

    def close(self):
        self.process.terminate()
        try:
            self.process.wait(120)
        finally:
            self.process.kill()

    def assert_stopped_cleanly(self):
        assert "nla-megatron: stopped." in self.output, self.output
        assert "nla-megatron: error" not in self.output, self.output
        assert "forcefully exiting" not in self.output, self.output  # torchrun's SIGKILL

    def wait_for_health(self, status, seconds=1200):
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if httpx.get(f"{self.url}/health", verify=TLS).status_code == status:
                    return
            time.sleep(0.2)
        raise AssertionError(f"the server did not start:\n{self.output[-6000:]}")


def assert_all_end(processes, seconds=120):
    deadline = time.monotonic() + seconds
    while running := [process for process in processes if _is_running(process)]:
        assert time.monotonic() < deadline, [process.cmdline() for process in running]
        time.sleep(0.2)


def _is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def running(folder, *args, ranks=1, env=None, module="nla_megatron", cold=True, health=200):
    """Run `python -m MODULE ARGS --port PORT` until it answers, and stop it afterwards."""
    port, log = free_port(), folder / "server.log"
    args = ["-m", module, *map(str, args), f"--port={port}"]
    python, needs = interpreter(cold=cold)
    command = [python, *(args if ranks == 1 else torchrun_arguments(ranks, *args))]
    # On a busy machine, a clean stop may outlast the 30 s after which torchrun kills its ranks.
    env = environment(TORCH_ELASTIC_SHUTDOWN_TIMEOUT="90", **needs | (env or {}))
    with log.open("w") as file:
        process = subprocess.Popen(command, env=env, stdout=file, stderr=file)
    with contextlib.closing(Server(process, port, log)) as server:
        server.wait_for_health(health)
        yield server
