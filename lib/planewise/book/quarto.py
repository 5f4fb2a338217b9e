"""Runs the Quarto program, and converts its log to an exception."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from planewise.book.processes import (
    ANSI_ESCAPE,
    create_temporary_directory,
    supervise_process_group,
)
from planewise.paths import write_bytes
from planewise.validation import InputError

#: For a single page. Quarto 1.4 makes it load scripts from a CDN.
MIN_QUARTO_VERSION = "1.5"
INSTALL_HINT = (
    "Install it from https://quarto.org/docs/get-started/, or with "
    "`conda install -c conda-forge quarto` and then activate that environment."
)


def find_quarto(min_version: str = MIN_QUARTO_VERSION) -> str:
    """Return the path of the `quarto` program, whose version must be at least `min_version`."""
    path = shutil.which("quarto")
    if path is None:
        raise InputError(f"Quarto is required, and is not on the PATH. {INSTALL_HINT}")
    version = subprocess.run([path, "--version"], capture_output=True, text=True).stdout.strip()
    actual, required = (list(map(int, re.findall(r"\d+", text))) for text in (version, min_version))
    if actual < required:
        raise InputError(
            f"Quarto {min_version} or newer is required, and {path} is {version or 'broken'}. "
            + INSTALL_HINT
        )
    return path


def run_quarto(command: list[str], directory: Path, environment: dict[str, str]) -> None:
    """Run `command` in `directory` on this interpreter, and relay progress and warnings."""
    log = []
    with create_temporary_directory() as temporary_directory:
        own = {"QUARTO_PYTHON": sys.executable, "NO_COLOR": "1", "TMPDIR": str(temporary_directory)}
        with (
            subprocess.Popen(
                command,
                cwd=directory,
                env={**os.environ, "QUARTO_PROFILE": "", **own, **environment},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                start_new_session=True,
            ) as process,
            supervise_process_group(process.pid),
        ):
            for line in process.stdout or ():
                log.append(ANSI_ESCAPE.sub("", line).rstrip())
                if environment and re.match(r"\s*(WARN|Executing|[\[(] *\d+/\d+[\])])", log[-1]):
                    print(log[-1], file=sys.stderr)
            process.wait()
        if process.returncode:
            raise convert_error(log, directory, "Quarto failed.")


def convert_error(log: list[str], directory: Path, summary: str) -> Exception:
    """Return a chapter's `InputError`, or else a `ChildProcessError` with the errors in `log`."""
    errors = [line for line in log if re.match(r"(\S+ failed\. )?[\w.]*(Error|ERROR)\b.*:", line)]
    if input_error := re.search(r"\bInputError: (.+)", "\n".join(errors)):
        return InputError(input_error[1])
    try:
        write_bytes(directory / ".space", bytes(1 << 22))
    except OSError as error:  # Quarto can fail without a message on a full disk.
        errors.append(f"Cannot write in {directory}: {error.strerror}.")
    return ChildProcessError(f"{summary} {' '.join(errors or log[-1:])}")
