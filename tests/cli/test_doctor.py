import json
import os
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest

from stepwell.cli.doctor import doctor
from stepwell.errors import RunFailed
from stepwell.workers.doctor import checks

ABSENT = ("ray", "prefect", "mlflow", "vllm", "megatron", "mooncake", "omegaconf", "datasets", "pyarrow", "chardet")


def run_doctor(tmp_path, **env):
    env = os.environ | {"TMPDIR": str(tmp_path), "NCCL_DEBUG": "WARN", "VLLM_API_KEY": "hunter2"} | env
    command = [sys.executable, "-m", "stepwell", "doctor", "--json"]
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and not list(tmp_path.glob("stepwell-doctor-*")), done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["ok"] and report["variables"].items() >= {"NCCL_DEBUG": "WARN", "VLLM_API_KEY": "***"}.items()
    return {check["name"]: check["state"] for check in report["checks"]}


@pytest.mark.slow
def test_it_tries_the_backends_on_a_machine_that_has_little_but_torch(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))")
    states = run_doctor(tmp_path, PYTHONPATH=os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2])]))
    assert [name for name, state in states.items() if state == "passed"] == [
        "devices",
        "torch trainer, transformers generator",
    ]
    assert len(states) == 11


@pytest.mark.slow
@pytest.mark.extended
def test_with_all_extras_only_what_needs_a_gpu_may_be_skipped(tmp_path_factory):
    assert list(run_doctor(tmp_path_factory.mktemp("d")).values())[:6] == ["passed"] * 6


@pytest.mark.parametrize(
    ("program", "said"),
    [
        ("print('\\x1b[2Jloading'); raise OSError('libcuda.so is missing')", "OSError: libcuda.so is missing"),
        ("import os; os.abort()", "it ended with status -6"),
        ("import time; time.sleep(100)", "it did not end within 2 s"),
    ],
)
def test_a_check_that_raises_crashes_or_hangs_is_reported(tmp_path, monkeypatch, capsys, program, said):
    (tmp_path / "trials.py").write_text(program)
    monkeypatch.syspath_prepend(tmp_path)
    run = checks.Doctor._run
    monkeypatch.setattr(checks.Doctor, "_run", lambda self, *_: run(self, "trials"))
    monkeypatch.setattr(checks, "TIME_LIMIT_S", 2 if "sleep" in program else 100)
    with pytest.raises(RunFailed, match=r"these checks failed: devices\. Put all of this output in a bug report"):
        doctor(Namespace(json=False))
    shown = capsys.readouterr().out
    assert f"failed  devices: {said}" in shown and "torch 2." in shown and "\x1b" not in shown


def test_a_gpu_that_only_the_driver_sees_is_a_failure(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(checks.Doctor, "_trial", lambda *_: {"gpus": 0, "detail": "torch sees no GPU"})
    (tmp_path / "output.log").touch()
    first = next(checks.Doctor(tmp_path, driver_sees_gpus=True).checks())
    assert first.state == "failed" and "Install a torch whose CUDA version" in first.detail
