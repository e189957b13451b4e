"""The driver's machine, as MLflow's system metrics."""

import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import psutil

if TYPE_CHECKING:
    from mlflow import MlflowClient

PERIOD_S = 10


class SystemMetrics:
    """MLflow's undocumented collectors, without its public monitor thread, which stops for good at the first outage."""

    def __init__(self, client: "MlflowClient", run_id: str) -> None:
        from mlflow.system_metrics.metrics import cpu_monitor, disk_monitor, gpu_monitor, network_monitor

        self._client, self._run_id = client, run_id
        kinds = (cpu_monitor.CPUMonitor, disk_monitor.DiskMonitor, network_monitor.NetworkMonitor)
        self._monitors: list[Any] = [kind() for kind in kinds]
        with suppress(Exception):  # it needs an NVIDIA GPU and nvidia-ml-py
            self._monitors.append(gpu_monitor.GPUMonitor())
        self._count = len(client.get_metric_history(run_id, "system/cpu_utilization_percentage"))
        self._due = 0.0

    def sample_if_due(self) -> None:
        from mlflow.entities import Metric

        if time.monotonic() < self._due:
            return
        if not self._due:  # the first reading of CPU use only sets the baseline
            psutil.cpu_percent()
            time.sleep(0.1)
        values: dict[str, float] = {}
        for monitor in self._monitors:
            monitor.collect_metrics()
            values |= monitor.aggregate_metrics()
            monitor.clear_metrics()
        stamp, step = int(time.time() * 1000), self._count
        self._count, self._due = step + 1, time.monotonic() + PERIOD_S
        self._client.log_batch(self._run_id, [Metric(f"system/{k}", v, stamp, step) for k, v in values.items()])
