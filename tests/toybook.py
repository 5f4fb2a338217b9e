"""A copy of the library around a two-chapter book, laid out as in a wheel. Tests may edit it."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import yaml

from planewise.paths import PACKAGE_ROOT, PROJECT_ROOT

# A test run in the background, or under nohup, would pass on ignored signals.
MAIN = """
import signal, planewise.cli
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
exit(planewise.cli.main())
"""
COMMAND = [sys.executable, "-c", MAIN]

LIBRARY = """
import os
import time
from pathlib import Path

import numpy as np
import pandas as pd

from planewise.book import cached
from planewise.parallel import get_cpu_count

GAIN = 1


def log_event(event):
    with Path(os.environ["TOY"], "log").open("a") as file:
        print(event, os.getpid(), os.getppid(), file=file)


@cached
def train_model(seed):
    log_event("train")
    return pd.DataFrame({"draw": GAIN * np.random.default_rng(seed).normal(size=2)})


def run_experiment(threshold, seed, fault):
    log_event(f"run-{threshold}-{seed}-{fault}")
    while fault == "hang" or Path(os.environ["TOY"], f"hold-{threshold}-{seed}").exists():
        time.sleep(0.05)
    if fault == "crash":
        os._exit(1)
    if fault == "raise":
        raise ValueError("toy <error>")
    rows = {"dataset": "toy", "method": "data", "metric": "draw", "threshold": [0.1, 0.2]}
    value = train_model(seed)["draw"] * threshold
    return pd.DataFrame(rows | {"threads": get_cpu_count(), "value": value})
"""

CHAPTER = """# A toy {#sec-toy}

```{python}
#| tags: [parameters]
threshold = 0.5
fault = "none"
seed = 0
datasets = ["iris"]
probe = False
```

```{python}
from planewise.book import open_page
from planewise.toy import run_experiment

page = open_page("toy", quick={})
params = page.parameters
draws = run_experiment(params.threshold, params.seed, params.fault)
page.measure(draws, "toy")
print("recompute", page.recompute)
if params.probe:
    page.measure(draws, "toy-probe")
```

## The first draw is `{python} f"{draws.value[0]:.4f}"`
"""


class ToyBook:
    def __init__(self, directory):
        self.directory = directory
        self.package = directory / "site" / "planewise"
        self.root = self.package / "_bundle"
        shutil.copytree(
            PACKAGE_ROOT, self.package, ignore=shutil.ignore_patterns("_bundle", "*.nb[ic]")
        )
        shutil.copytree(PROJECT_ROOT / "data" / "published", self.root / "data" / "published")
        pages = shutil.ignore_patterns("*.qmd", "*_files")
        shutil.copytree(PROJECT_ROOT / "chapters", self.root / "chapters", ignore=pages)
        for name in ("_quarto.yml", "_quarto-quick.yml"):
            shutil.copy(PROJECT_ROOT / name, self.root / name)
        (self.package / "toy.py").write_text(LIBRARY)
        (self.root / "chapters" / "toy.qmd").write_text(CHAPTER)
        (self.root / "chapters" / "twin.qmd").write_text(
            CHAPTER.replace('"toy', '"twin').replace("sec-toy", "sec-twin")
        )
        (self.root / "index.qmd").write_text("# Front\n\n```{python}\n1\n```\n")
        keep_chapters(self.root, "toy", "twin")
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(self.package.parent), os.getenv("PYTHONPATH", "")]),
            "PLANEWISE_CACHE": str(directory / "cache"),
            "PLANEWISE_DATA": str(directory / "data"),
            "TOY": str(directory),
        }

    @contextmanager
    def start_command(self, *command, **environment):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(
            command, cwd=self.directory, env=self.environment | environment, **pipes
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    def run_command(self, *command, **environment):
        with self.start_command(*command, **environment) as process:
            stdout, stderr = process.communicate(timeout=600)
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def run_planewise(self, line, **environment):
        return self.run_command(*COMMAND, *line.split(), **environment)

    def edit_file(self, name, old, new):
        text = (self.package / name).read_text()
        assert old in text
        (self.package / name).write_text(text.replace(old, new))

    def read_events(self, prefix):
        """Return each logged event that starts with `prefix`, with its process id and parent id."""
        log = self.directory / "log"
        lines = log.read_text().splitlines() if log.exists() else []
        return [line.split() for line in lines if line.startswith(prefix)]


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"The condition is false after {timeout} s."
        time.sleep(0.05)


def has_exited(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    return True


def keep_chapters(root, *names):
    """Reduce the book in `root` to its front page and the chapters `names`."""
    path = Path(root, "_quarto.yml")
    config = yaml.safe_load(path.read_text("utf-8"))
    chapters = ["index.qmd", *(f"chapters/{name}.qmd" for name in names)]
    config["book"] |= {"chapters": chapters, "appendices": []}
    path.write_text(yaml.safe_dump(config))
