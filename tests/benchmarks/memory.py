"""The resident memory of a benchmark's processes, summed. A shared library counts for each."""

import threading
from contextlib import suppress

import psutil


class MemoryMonitor(threading.Thread):
    """Samples the processes whose `PLANEWISE_CACHE` is `cache`, since some are not descendants."""

    def __init__(self, cache):
        super().__init__(daemon=True)
        self.cache, self.stopped = str(cache), threading.Event()
        self.earlier_pids, self.current, self.peak = set(psutil.pids()), 0, 0

    def run(self):
        while not self.stopped.wait(0.1):
            total = 0
            for pid in set(psutil.pids()) - self.earlier_pids:
                with suppress(psutil.Error):
                    process = psutil.Process(pid)
                    if process.environ().get("PLANEWISE_CACHE") == self.cache:
                        total += process.memory_info().rss
            self.current, self.peak = total, max(self.peak, total)

    def pop_peak(self):
        """Return the peak in bytes since the last call."""
        peak, self.peak = max(self.peak, self.current), 0
        return peak

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stopped.set()
