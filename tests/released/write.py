"""Has release 0.1.0 write `0.1.0.tar.xz` and `0.1.0.json`, which the tests beside this file hold today's code to.

python -m tests.released.write

Run it with the libraries that the release resolves to. What it writes is committed, and is not meant to change.
"""

import json
import shutil
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path

from stepwell.records.journal import Journal
from tests.project import descendants, still_running, wait_until
from tests.released.archive import ARCHIVE, NAMES, ROOT
from tests.tiny import save_tiny_model
from tests.up import Up

COMMIT = "6d58e4c"
CHECKOUT = Path(__file__).parents[2]

# With a large eps, the rounding of another CPU stays small in the weights.
RECIPE = """\
policy:
  model_name: model
  optimizer: {lr: 1e-2, eps: 1e-3}
  generation: {max_new_tokens: 6}
grpo: {max_num_steps: 4, num_prompts_per_step: 2, num_generations_per_prompt: 3, val_period: 2, max_val_samples: 2}
data: {train: train.jsonl, validation: train.jsonl}
env: {rewards: ["rewards.py:score"], timeout_s: 900}
checkpointing: {save_period: 2}
logger: {mlflow: {promote_to: champion}}
"""

REWARDS = """\
import time
from pathlib import Path

calls = 0


def score(completion_ids):
    global calls
    calls += 1
    while calls > 22 and Path(__file__).with_name("hold").exists():  # in step 4
        time.sleep(0.05)
    return sum(completion_ids) % 11 / 10
"""

LIST_NAMES = """
import json
from pathlib import Path

import stepwell
from stepwell.cli.main import build_parser
from stepwell.configs.schema import fields

names = {"python": stepwell.__all__, "recipe keys": list(dict(fields()))}
names["shipped recipes"] = sorted(file.stem for file in Path(stepwell.__file__).parent.glob("configs/recipes/*.yaml"))
names["commands"] = {
    command: [word for action in parser._actions for word in action.option_strings or [action.metavar]]
    for command, parser in build_parser()[1].items()
}
print(json.dumps(names))
"""


def train(user):
    """A finished run, a sweep, and two runs that stop in step 4: one killed, and one cancelled in the UI."""
    user.begin("recipe.yaml")
    user.cli("train", "recipe.yaml", "--run-dir", "finished")
    user.cli("sweep", "recipe.yaml", "grpo.seed=1,2", "grpo.max_num_steps=1", "name=swept", "--run-dir", "sweep")
    user.write("eval.json", user.cli("eval", "finished", "recipe.yaml", "-k", 2, "--json").splitlines()[-1])

    user.write("hold")
    flow_run = user.api(f"deployments/{user.api('deployments/name/train/recipe')['id']}/create_flow_run")["id"]
    journal = user.journal_of(flow_run)
    wait_until(lambda: journal.commits.last_number() == 3)
    user.set_state(flow_run, "CANCELLING")
    user.wait_for_state(flow_run, "Cancelled")
    user.end()

    driver = user.start("train", "recipe.yaml", "--run-dir", "killed")
    wait_until(lambda: Journal(ROOT / "killed").commits.last_number() == 3)
    processes = descendants(driver)
    driver.kill()
    wait_until(lambda: not still_running(processes))
    (ROOT / "hold").unlink()


def record_answers(user):
    """What the release says of its own runs."""
    user.cli("export", "killed", "--step", 3, "-o", "step-3")
    answers = {"eval": [json.loads((ROOT / "eval.json").read_text())]}
    for words in (
        "status killed",
        "status finished",
        "metrics killed",
        "rollouts killed --step 3",
        "check recipe.yaml",
    ):
        answers[words] = [json.loads(line) for line in user.cli(*words.split(), "--json").splitlines()]
    (ROOT / "eval.json").unlink()
    user.write("answers.json", json.dumps(answers))
    names = json.loads(subprocess.check_output([sys.executable, "-P", "-c", LIST_NAMES], env=user.env))
    names["JSON fields"] = {words.split()[0]: sorted(set().union(*lines)) for words, lines in answers.items()}
    NAMES.write_text(json.dumps(names, indent=1) + "\n")


def pack():
    """Less what names the machine that wrote it, and Prefect's copy of its UI."""
    for folder in (ROOT / "source", ROOT / "home/prefect/ui", *ROOT.rglob("__pycache__")):
        shutil.rmtree(folder, ignore_errors=True)
    for log in ROOT.rglob("*.log"):
        log.write_text("")
    for file in ROOT.rglob("*.db"):
        with closing(sqlite3.connect(file)) as database:
            database.execute("vacuum")
    places = [str(place).encode() for place in (sys.prefix, sys.base_prefix, CHECKOUT, f"{Path.home()}/")]
    naming = [file for file in ROOT.rglob("*") if file.is_file() and any(p in file.read_bytes() for p in places)]
    assert not naming, naming
    with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
        archive.add(ROOT, ".")


if __name__ == "__main__":
    (ROOT / "source").mkdir(parents=True)
    release = subprocess.check_output(["git", "archive", COMMIT, "stepwell"], cwd=CHECKOUT)
    subprocess.run(["tar", "-x"], input=release, cwd=ROOT / "source", check=True)
    user = Up(ROOT, save_tiny_model(ROOT / "model", hidden_size=16, intermediate_size=16, num_hidden_layers=1))
    user.env |= {"PYTHONPATH": str(ROOT / "source"), "OMP_NUM_THREADS": "1"}
    user.write("recipe.yaml", RECIPE)
    user.write("rewards.py", REWARDS)
    train(user)
    record_answers(user)
    pack()
    shutil.rmtree(ROOT)
