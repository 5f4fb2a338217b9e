"""Execution of one notebook by papermill, in a kernel that never outlives its owner."""

import json
import logging
import os
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from planewise.book.fork_server import ForkedProcess, ForkServer
from planewise.book.notebooks import Notebook
from planewise.book.processes import (
    ANSI_ESCAPE,
    create_temporary_directory,
    get_inherited_environment,
    supervise_process_group,
)
from planewise.paths import write_bytes

# What papermill would log is in the `ExecutionResult`.
logging.getLogger("papermill").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class ExecutionResult:
    """The outcome of one notebook. It holds file contents, as a Dask worker may share no disk."""

    error: str = ""
    traceback: str = ""
    seconds: float = 0
    notebook: bytes = field(default=b"", repr=False)
    #: By path relative to `PLANEWISE_RESULTS`.
    files: dict[str, bytes] = field(default_factory=dict, repr=False)


def execute_notebook(
    notebook: Notebook,
    parameters: dict[str, Any],
    environment: dict[str, str],
    should_stop: Callable[[], bool] = lambda: False,
    working_directory: Path | None = None,
    fork_server: ForkServer | None = None,
) -> ExecutionResult:
    """Execute `notebook` until it ends or `should_stop()`. A failure is returned, not raised."""
    import asyncio  # These imports would delay a render that executes nothing.

    import nbformat
    import papermill
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import AsyncKernelManager
    from jupyter_client.provisioning import LocalProvisioner
    from jupyter_core.utils import ensure_event_loop
    from nbclient.exceptions import DeadKernelError

    from planewise.parallel import WORKER_PROCESS_VARIABLE

    # Locating ipykernel 6 imports its debugger, which would warn on stderr.
    os.environ.setdefault("PYDEVD_DISABLE_FILE_VALIDATION", "1")
    start = time.monotonic()
    executed: list[Any] = []
    error = traceback = ""
    with create_temporary_directory() as directory, ExitStack() as cleanup:
        results = Path(environment.get("PLANEWISE_RESULTS") or directory / "results")
        inherited = get_inherited_environment()
        own = {"PLANEWISE_RESULTS": results, "TMPDIR": directory, WORKER_PROCESS_VARIABLE: 1}
        launch_options = {
            "env": inherited | environment | {name: str(value) for name, value in own.items()},
            "cwd": working_directory,
            "stdout": subprocess.DEVNULL,
            "stderr": subprocess.DEVNULL,
        }

        if not (loop := ensure_event_loop()).is_running():
            cleanup.callback(loop.close)  # nbclient creates one for each thread, and closes none.
            # An interrupt leaves tasks pending, which the closed loop would report on stderr.
            cleanup.callback(loop.set_exception_handler, lambda *_: None)

        class Provisioner(LocalProvisioner):
            async def launch_kernel(self, cmd: list[str], **options: Any) -> Any:
                if fork_server is None:
                    return await super().launch_kernel(cmd, **options)
                pid = fork_server.fork_kernel(
                    cmd[cmd.index("-f") :], options["env"], options["cwd"]
                )
                self.process = ForkedProcess(pid)  # type: ignore[assignment]
                self.pid = self.pgid = pid
                return self.connection_info

        class KernelManager(AsyncKernelManager):
            """Starts this interpreter, whatever kernelspecs the user has, on private sockets."""

            def __init__(self, **options: Any) -> None:
                super().__init__(
                    kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
                    connection_file=f"{directory}/kernel.json",
                    **options | {"transport": "ipc", "ip": f"{directory}/k"},
                )

            async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
                self.provisioner = Provisioner(kernel_spec=self.kernel_spec, parent=self)
                await super().start_kernel(**options | launch_options)
                cleanup.enter_context(supervise_process_group(self.provisioner.pgid))  # type: ignore[arg-type]
                self.monitor = asyncio.create_task(self.kill_on_request())

            async def kill_on_request(self) -> None:
                while not should_stop():
                    await asyncio.sleep(0.1)
                if self.provisioner:
                    await self.provisioner.kill()

            async def cleanup_resources(self, restart: bool = False) -> None:  # type: ignore[override]
                self.monitor.cancel()
                await super().cleanup_resources(restart)

        write_bytes(directory / "chapter.ipynb", json.dumps(notebook).encode())
        try:
            papermill.execute_notebook(
                directory / "chapter.ipynb",
                None,
                parameters,
                kernel_name="python3",
                progress_bar=False,
                kernel_manager_class=KernelManager,
                shutdown_kernel="immediate",
                on_notebook_start=lambda notebook: executed.append(notebook),  # Kept after a crash.
            )
        except papermill.PapermillExecutionError as failure:
            error = format_error(failure.ename, failure.evalue)
            traceback = ANSI_ESCAPE.sub("", "\n".join(failure.traceback))
        except (DeadKernelError, RuntimeError) as failure:
            error = format_error("The kernel stopped", failure)
        paths = [path for path in (directory / "results").rglob("[!.]*") if path.is_file()]
        files = {path.relative_to(results).as_posix(): path.read_bytes() for path in paths}
    content = nbformat.writes(executed[0]).encode() if executed else b""
    return ExecutionResult(error, traceback, round(time.monotonic() - start, 1), content, files)


def format_error(kind: str, message: object) -> str:
    """Format an error as one line."""
    return " ".join(f"{kind}: {message}".split())
