import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.project import mlflow_steps

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=Path(__file__).parents[1], check=True)
    (wheel,) = folder.glob("*.whl")
    return wheel


def test_the_wheel_holds_one_name(wheel):
    names = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in names if not name.endswith(".dist-info")} == {"stepwell"}


def test_it_trains_when_installed_alone_with_the_newest_dependencies_it_allows(wheel, project, tiny_model):
    """The checkout's environment can't show this: its extras and its `exclude-newer` hold back other packages.

    uv links what its cache holds, so this downloads only the packages that differ from the checkout's.
    """
    venv = project.folder / "venv"
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "PYTHONDONTWRITE"))}
    env["STEPWELL_HOME"] = str(project.folder / "home")

    def run(*words):
        subprocess.run(words, cwd=project.folder, env=env, check=True)

    try:
        run("uv", "venv", "--python", sys.executable, venv)
        run("uv", "pip", "install", "--python", venv, wheel)
        settings = (f"policy.model_name={tiny_model}", "grpo.max_num_steps=1", "grpo.max_val_samples=2")
        run(venv / "bin/stepwell", "train", "quickstart", *settings, "--run-dir", "run")
    finally:
        shutil.rmtree(venv, ignore_errors=True)
    assert (project.run_dir / "model/model.safetensors").exists()
    assert mlflow_steps(project.journal) == [1]
