"""A process that imports the chapters' libraries once, and forks a kernel for each notebook."""

import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from planewise.book.processes import get_inherited_environment, supervise_process_group

#: What most chapters import. A `ForkServer` imports them once for all of its kernels.
PRELOADED_MODULES = (
    "ipykernel.debugger",
    "ipykernel.kernelapp",
    "matplotlib.pyplot",
    "numba",
    "pandas",
    "seaborn",
    "sklearn.manifold",
)
#: IPython adds the working directory to `sys.path` again, unless Python runs with -P.
FORK_SERVER_CODE = f"""import sys
sys.path = [entry for entry in sys.path if entry]
from {__name__} import serve_forks
serve_forks()"""


class ForkServer(ExitStack):
    """Forks single-threaded kernels from a process that starts at the first request. Linux only."""

    def __init__(self) -> None:
        super().__init__()
        self.lock = threading.Lock()
        self.process: Any = None

    def fork_kernel(self, arguments: list[str], env: dict[str, str], cwd: Path | None) -> int:
        """Start a kernel in a new session, and return its process id."""
        from planewise.parallel import SINGLE_THREAD_ENVIRONMENT

        with self.lock:
            if not self.process:
                self.process = subprocess.Popen(
                    [sys.executable, "-c", FORK_SERVER_CODE],
                    env={**get_inherited_environment(), **SINGLE_THREAD_ENVIRONMENT},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    start_new_session=True,
                )
                self.enter_context(self.process)
                self.enter_context(supervise_process_group(self.process.pid))
            request = json.dumps([arguments, env, str(cwd or Path.cwd())])
            print(request, file=self.process.stdin, flush=True)
            if reply := self.process.stdout.readline():
                return int(reply)
        raise RuntimeError("The fork server exited.")


def serve_forks() -> None:
    """Import `PRELOADED_MODULES`, then fork a kernel for each request on stdin."""
    gc.disable()  # Imports create no garbage, and a collection would copy the shared pages.
    modules = {name: importlib.import_module(name) for name in PRELOADED_MODULES}
    modules["pandas"].set_option("display.max_columns", 20)  # Its default inside a kernel.
    for name in [name for name in sys.modules if name.partition(".")[0] == "planewise"]:
        del sys.modules[name]  # Each kernel loads the current files, and reports them as read.
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system reaps the kernels.
    while (request := sys.stdin.readline()) and os.fork():
        pass
    if not request:
        return
    arguments, environment, working_directory = json.loads(request)
    os.setsid()
    print(os.getpid(), flush=True)
    for descriptor in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.environ.update(environment)
    os.chdir(working_directory)
    tempfile.tempdir = None
    gc.enable()
    application = modules["ipykernel.kernelapp"].IPKernelApp
    application.launch_instance(arguments, parent_handle=os.getppid())


class ForkedProcess:
    """What jupyter_client uses of a `Popen`, for a process that is not a child of this one."""

    stdin = stdout = stderr = None

    def __init__(self, pid: int) -> None:
        self.pid = pid

    def send_signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def poll(self) -> int | None:
        return None if os.path.exists(f"/proc/{self.pid}/cwd") else 1  # A zombie has no cwd.

    wait = poll  # It is called only after the process has exited.
