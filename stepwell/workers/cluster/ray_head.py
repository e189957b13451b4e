"""A private one-node Ray cluster, as a program: `python -m stepwell.workers.cluster.ray_head FOLDER`.

It writes its address to FOLDER/address and then waits to be ended.
"""

import signal
import sys
from pathlib import Path

import ray
import ray._private.node
import ray._private.services


def _main(folder: Path) -> None:
    # Ray starts its dashboard process even with include_dashboard=False, and that process asks cloud
    # metadata addresses even with usage statistics off. Actors work without it.
    ray._private.services.start_api_server = lambda *args, **kwargs: (None, None)
    # Nothing scales this cluster or reads its workers' output, and each of these processes wakes all the time.
    for name in ("start_monitor", "start_log_monitor"):
        setattr(ray._private.node.Node, name, lambda self: None)
    # Our actors reserve no CPUs, and Ray would start an idle process for each one that it is told of.
    ray.init("local", num_cpus=0, include_dashboard=False, log_to_driver=False, _temp_dir=str(folder))
    (folder / "starting").write_text(ray.get_runtime_context().gcs_address)
    (folder / "starting").rename(folder / "address")
    while True:
        signal.pause()


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
