"""Temporary directories and process groups that never outlive their owner."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

ANSI_ESCAPE = re.compile(r"\x1b\[[\d;]*m")
#: macOS limits a socket path to 103 bytes. The remainder is for our subdirectory and socket name.
MAX_TEMPORARY_ROOT_BYTES = 60


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a private directory, with a path short enough for sockets, that is always removed."""
    root = "/tmp" if len(tempfile.gettempdirb()) > MAX_TEMPORARY_ROOT_BYTES else None
    directory = Path(tempfile.mkdtemp(prefix="planewise-", dir=root)).resolve()
    # If this process was killed, its children may still write until they are killed too.
    with _run_at_exit('read -r line || sleep 0.5; rm -rf -- "$1"', directory):
        yield directory


def supervise_process_group(group_id: int) -> AbstractContextManager[None]:
    return _run_at_exit('read -r line; kill -s KILL -- "-$1"', group_id)


@contextmanager
def _run_at_exit(script: str, argument: object) -> Iterator[None]:
    """Start the shell `script`, whose `read` returns when the block ends or this process dies."""
    shell = subprocess.Popen(
        ["/bin/sh", "-c", script, "sh", str(argument)],
        env={"PATH": os.pathsep.join([os.defpath, *os.get_exec_path()])},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # A signal to this process's group must not reach it.
    )
    try:
        yield
    finally:
        shell.communicate(b"\n")


def get_inherited_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
