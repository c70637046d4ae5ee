"""A real MLflow server on loopback, and a proxy that makes it slow or unreliable."""

import os
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
from launching import free_port


class MlflowServer:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.uri = f"http://127.0.0.1:{self.port}"
        self._process = None

    def start(self):
        if self._process:
            return
        stores = [f"--backend-store-uri=sqlite:///{self.folder}/mlflow.db", f"--artifacts-destination={self.folder}"]
        command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={self.port}", "--workers=1"]
        light = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
        with (log := self.folder / "server.log").open("a") as file:
            self._process = psutil.Popen(
                command + stores, cwd=self.folder, env=os.environ | light, stdout=file, stderr=subprocess.STDOUT
            )
        while not self._answers():
            assert self._process.poll() is None, log.read_text()
            time.sleep(0.2)

    def kill(self):
        if self._process:
            for process in [self._process, *self._process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()
            self._process = None

    def _answers(self):
        with suppress(OSError), closing(HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False


class Proxy(ThreadingHTTPServer):
    """`before_answer` is called once the server has done a request. If it returns False, the answer is lost."""

    def __init__(self, server, delay=0.0):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.target, self.delay = server.port, delay
        self.uri = f"http://127.0.0.1:{self.server_port}"
        self.before_answer = lambda path: True
        self.refused = 0
        self.open = threading.Event()
        """Requests hang while it is clear."""
        self.open.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.open.set()
        self.shutdown()
        self.server_close()


class _Forward(BaseHTTPRequestHandler):
    def forward(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not proxy.open.is_set():
            proxy.open.wait()
            return
        time.sleep(proxy.delay)
        try:
            with closing(HTTPConnection("127.0.0.1", proxy.target)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                answer = connection.getresponse()
                content = answer.read()
        except (OSError, HTTPException):
            proxy.refused += 1
            return
        if proxy.before_answer(self.path):
            with suppress(OSError):  # The client may have been killed.
                self.send_response(answer.status)
                self.send_header("Content-Type", answer.getheader("Content-Type", "text/plain"))
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward

    def log_message(self, *_):
        pass
