"""One `stepwell train` command, under faults, to its end."""

import json
import os
import random
import sched
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.soak.leftovers import Leftovers
from benchmarks.soak.mlflow_server import MlflowServer
from benchmarks.soak.moments import Watcher
from benchmarks.soak.plan import RandomPlan
from benchmarks.soak.victims import RAY, WORKERS, Victims, by_name, descendants, describe, is_alive, is_awake
from stepwell.records.journal import Journal

_FREEZE_S = (0.05, 1.0)
_HANG_S = (3.0, 8.0)
"""For those that nothing of stepwell's can end. The driver is then killed, and MLflow's server is continued."""
_CENSUS_S = 0.25


class Trial:
    def __init__(
        self,
        folder: Path,
        words: Sequence[str],
        env: Mapping[str, str],
        plan: RandomPlan | None,
        *,
        stall_s: float,
        mlflow: MlflowServer | None = None,
    ) -> None:
        """Trains in `folder`, into `folder/run`. It has stalled after `stall_s` with no commit and no new fault."""
        self.journal, self.output, self._log = Journal(folder / "run"), folder / "output.log", folder / "faults.jsonl"
        self._folder, self._plan, self._stall_s, self._mlflow = folder, plan, stall_s, mlflow
        self._command = [sys.executable, "-m", "stepwell", "train", *words, "--run-dir", "run"]
        self._env = {**os.environ, **env, "PYTHONFAULTHANDLER": "1"}
        self._env |= {"MLFLOW_TRACKING_URI": mlflow.url} if mlflow else {}
        self.output.touch()
        self.watcher, self._timers = Watcher(self.journal, self.output), sched.scheduler()
        self._frozen = set[psutil.Process]()
        self._victims: Victims = {}
        self._census_at, self._is_killed = 0.0, False
        self.faults: list[dict] = []
        self.has_finished = False

    def run(self) -> list[str]:
        """Returns its findings: an exit, a stall, or what it left behind."""
        self._leftovers, self._began = Leftovers(), time.monotonic()
        self._env["TMPDIR"] = str(self._leftovers.scratch)
        try:
            if finding := self._drive() or self._catch_up():
                return [finding]
            self.has_finished = True
            return self._leftovers.find(Path(self._env["STEPWELL_HOME"]), self.journal.folder)
        finally:
            self._thaw_all()
            self._leftovers.clear()
            self._driver.wait()

    def _launch(self) -> None:
        self.watcher.note_launch()
        with self.output.open("ab") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self._driver = subprocess.Popen(
                self._command, cwd=self._folder, env=self._env, start_new_session=True, **streams
            )
        self._process, self._is_killed, self._victims = psutil.Process(self._driver.pid), False, {}
        self._leftovers.note([self._process])
        self._stirred = time.monotonic()

    def _drive(self) -> str | None:
        self._launch()
        while (status := self._driver.poll()) is None or self._is_killed:
            if status is not None:
                self._launch()
            self.watcher.look()
            for moment in self.watcher.take_begun():
                self._stirred = time.monotonic() if moment == "step" else self._stirred
                for rng in self._plan.aims(moment) if self._plan else ():
                    delay_s = rng.uniform(0, self.watcher.usual_s(moment))
                    self._timers.enter(delay_s, 0, self._strike, (rng, self._process))
            self._timers.run(blocking=False)
            if time.monotonic() > self._stirred + self._stall_s:
                return self._stalled()
            is_urgent = self.watcher.expects_write or self.watcher.moment in ("checkpoint", "export")
            if not is_urgent and time.monotonic() > self._census_at + _CENSUS_S:
                self._take_census()
            time.sleep(0.001 if is_urgent else 0.005)
        self.watcher.look()
        self._thaw_all()
        if status:
            last = self.output.read_text(errors="replace").splitlines()[-3:]
            return f"exit with status {status} in {self.watcher.moment}, after step {self.watcher.step}: {last}"
        return None

    def _catch_up(self) -> str | None:
        """If a user's MLflow is down when a run ends, the run says so, and the same command adds the rest later."""
        if not (self._mlflow and any(fault["victim"] == "mlflow" for fault in self.faults)):
            return None
        self._mlflow.wait()
        self._plan = None
        return self._drive() if "MLflow lacks" in self.output.read_text(errors="replace") else None

    def _take_census(self) -> None:
        processes = descendants(self._process)
        self._leftovers.note([self._process, *processes])
        self._victims = by_name(processes) | {"driver": [self._process]}
        if self._mlflow:
            self._victims["mlflow"] = self._mlflow.processes()
        self._census_at = time.monotonic()

    def _strike(self, rng: random.Random, driver: psutil.Process) -> None:
        if driver is not self._process or self._is_killed:
            return
        if self.watcher.moment not in ("checkpoint", "export"):  # which would be over by the end of a census
            self._take_census()
        present = {name: awake for name, all_ in self._victims.items() if (awake := list(filter(is_awake, all_)))}
        if not (chosen := self._plan.choose(rng, self.watcher.moment, self.watcher.step, present)):
            return
        victim, kind = chosen
        process = rng.choice(present[victim])
        self.watcher.look()
        if not self._signal(process, signal.SIGKILL if kind == "kill" else signal.SIGSTOP):
            return
        self._record(victim, kind, process)
        if kind == "kill" and victim in (*WORKERS, *RAY, "mooncake-master"):
            self.watcher.note_loss()
        elif kind == "hang" and victim == "driver":
            self._timers.enter(rng.uniform(*_HANG_S), 0, self._signal, (process, signal.SIGKILL))
        elif kind == "freeze" or (kind == "hang" and victim == "mlflow"):
            self._frozen.add(process)
            self._timers.enter(rng.uniform(*_FREEZE_S if kind == "freeze" else _HANG_S), 0, self._thaw, (process,))

    def _signal(self, process: psutil.Process, number: int) -> bool:
        """Whether it reached a live process."""
        with suppress(psutil.NoSuchProcess):
            if is_alive(process):
                process.send_signal(number)
                self._is_killed |= process is self._process and number == signal.SIGKILL
                return True
        return False

    def _thaw(self, process: psutil.Process) -> None:
        self._frozen.discard(process)
        self._signal(process, signal.SIGCONT)

    def _thaw_all(self) -> None:
        for timer in self._timers.queue:
            self._timers.cancel(timer)
        for process in list(self._frozen):
            self._thaw(process)

    def _record(self, victim: str, kind: str, process: psutil.Process) -> None:
        self._stirred = time.monotonic()
        fault = {"victim": victim, "kind": kind, "moment": self.watcher.moment, "after_step": self.watcher.step}
        self.faults.append(fault | {"pid": process.pid, "second": round(self._stirred - self._began, 3)})
        with self._log.open("a") as log:
            print(json.dumps({"clock": time.strftime("%H:%M:%S"), **self.faults[-1]}), file=log)

    def _stalled(self) -> str:
        frozen = [describe(each) for each in descendants(self._process) if is_alive(each) and not is_awake(each)]
        self._take_census()
        self._signal(self._process, signal.SIGABRT)  # which writes its threads' stacks to logs/driver.log
        with suppress(subprocess.TimeoutExpired):
            self._driver.wait(5)
        return (
            f"stall of {self._stall_s:g} s in {self.watcher.moment}, after step {self.watcher.step}; frozen: {frozen}"
        )
