"""A private one-node Ray cluster, as a program: `python -m stepwell.workers.cluster.ray_head FOLDER`.

It writes its address to FOLDER/address and then waits to be ended.
"""

import signal
import sys
from pathlib import Path

import ray

from stepwell.workers.cluster.ray_private import start_minimal_head


def _main(folder: Path) -> None:
    start_minimal_head(folder)
    (folder / "starting").write_text(ray.get_runtime_context().gcs_address)
    (folder / "starting").rename(folder / "address")
    while True:
        signal.pause()


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
