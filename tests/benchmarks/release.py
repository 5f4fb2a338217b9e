"""Version 0.2.0 as a peer. It is extracted from the repository's history."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

COMMIT = "9c36af9"
TESTS = Path(__file__).parents[1]


def extract_release(directory):
    """Write the release's files to `directory`."""
    archive = subprocess.check_output(["git", "archive", COMMIT], cwd=TESTS.parent)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(directory, filter="data")
    # The release starts its kernels through an entry point, as if it were installed.
    metadata = Path(directory, "lib", "planewise-0.2.0.dist-info")
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: planewise\nVersion: 0.2.0\n")
    (metadata / "entry_points.txt").write_text(
        "[jupyter_client.kernel_provisioners]\nplanewise = planewise.kernel:Provisioner\n"
    )


def run_in_release(case, *arguments):
    """Call `case` with the release's library. Its arguments and result are passed as JSON."""
    program = (
        "import json, sys, planewise; assert planewise.__file__.startswith(sys.argv[1]);"
        f"from {case.__module__} import {case.__name__} as case;"
        "print(json.dumps(case(*json.loads(sys.argv[2]))))"
    )
    with tempfile.TemporaryDirectory() as directory:
        extract_release(directory)
        command = [sys.executable, "-c", program, directory, json.dumps(arguments)]
        environment = os.environ | {"PYTHONPATH": str(Path(directory, "lib"))}
        output = subprocess.check_output(command, cwd=TESTS, env=environment)
    return json.loads(output.splitlines()[-1])
