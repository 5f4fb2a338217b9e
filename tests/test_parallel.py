import os
import subprocess
import sys

import pytest
import sklearn
from jupyter_client.manager import run_kernel

from planewise.parallel import map_in_threads

LONG_CALLS = """
import time
from planewise import parallel
parallel.PROGRESS_DELAY = 0.1
for _ in parallel.show_progress(range(1), "Counted"):
    time.sleep(0.5)
with parallel.show_elapsed_time("Uncounted"):
    time.sleep(0.5)
parallel.PROGRESS_DELAY = 60
list(parallel.show_progress(range(3), "Short"))
"""


def test_thread_pool_uses_callers_scikit_learn_configuration():
    def get_output_setting(_):
        return sklearn.get_config()["transform_output"]

    with sklearn.config_context(transform_output="pandas"):
        assert set(map_in_threads(get_output_setting, range(4), "")) == {"pandas"}
    assert set(map_in_threads(get_output_setting, range(4), "")) == {"default"}


@pytest.mark.skipif(os.name == "nt", reason="Needs a pseudoterminal.")
def test_progress_appears_in_terminal_and_not_in_pipe():
    import termios

    command, (reader, writer) = [sys.executable, "-c", LONG_CALLS], os.openpty()
    termios.tcsetwinsize(writer, (24, 80))
    subprocess.run(command, stderr=writer, check=True, start_new_session=True)
    os.write(writer, b"\n")
    output = os.read(reader, 1 << 16).decode(errors="replace")
    os.close(reader), os.close(writer)
    assert "Counted" in output and "Uncounted: 00:0" in output and "Short" not in output
    piped = subprocess.run(command, capture_output=True, check=True, start_new_session=True)
    assert piped.stdout + piped.stderr == b""


def test_progress_appears_in_interactive_kernel_and_not_in_rendered_page():
    def collect_output(client, allow_stdin):
        messages = []
        client.execute_interactive(
            LONG_CALLS, allow_stdin=allow_stdin, output_hook=messages.append, timeout=60
        )
        return "".join(message["content"].get("text", "") for message in messages)

    with run_kernel() as client:
        assert collect_output(client, allow_stdin=False) == ""  # As nbclient sends its requests.
        output = collect_output(client, allow_stdin=True)
    assert "Counted" in output and "Uncounted" in output and "Short" not in output
