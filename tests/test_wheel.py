import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_the_wheel_holds_one_name_and_trains_outside_the_checkout(project, prefect_server):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", project.folder],
        cwd=Path(__file__).parents[1],
        check=True,
    )
    (wheel,) = project.folder.glob("*.whl")
    names = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in names if not name.endswith(".dist-info")} == {"stepwell"}

    site = project.folder / "site"
    shutil.unpack_archive(wheel, site, "zip")
    project.use(prefect_server)
    project.env["PYTHONPATH"] = str(site)
    where = [sys.executable, "-c", "import stepwell; print(stepwell.__file__)"]
    assert subprocess.check_output(where, cwd=project.folder, env=os.environ | project.env, text=True).startswith(
        str(site)
    )
    model = f"policy.model_name={project.recipe().policy.model_name}"
    project.cli("train", "quickstart", model, "grpo.max_num_steps=1", "grpo.max_val_samples=2", "--run-dir", "run")
    assert (project.run_dir / "model/model.safetensors").exists()


@pytest.mark.extended
def test_it_trains_when_installed_alone_with_the_newest_dependencies_it_allows(project):
    """The checkout's environment can't show this: its extras hold back other packages."""
    venv = project.folder / "venv"
    try:
        subprocess.run(["uv", "venv", "--python", sys.executable, venv], cwd=project.folder, check=True)
        install = ["uv", "pip", "install", "--python", venv, Path(__file__).parents[1]]
        subprocess.run(install, cwd=project.folder, check=True)
        train = [venv / "bin/stepwell", "train", "recipe.yaml", "--run-dir", "run"]
        env = os.environ | {"STEPWELL_HOME": str(project.folder / "home")}
        subprocess.run(train, cwd=project.folder, env=env, check=True)
    finally:
        shutil.rmtree(venv, ignore_errors=True)
    assert (project.run_dir / "model/model.safetensors").exists()
