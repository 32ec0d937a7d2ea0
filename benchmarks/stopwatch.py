"""Runs a command, and writes its seconds and the peak memory of its largest process to a file.

It is a small process of its own, since a child's peak starts from its parent's, and polling would take a core's time.
"""

import resource
import subprocess
import sys
import time
from pathlib import Path

if __name__ == "__main__":
    start = time.perf_counter()
    status = subprocess.call(sys.argv[2:])
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    Path(sys.argv[1]).write_text(f"{time.perf_counter() - start} {peak}")
    sys.exit(status)
