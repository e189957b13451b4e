"""The shipped pipeline, copied into a project and given recipes for its tiny model."""

import runpy
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from stepwell.flows import session
from tests.inprocess import Runtime, without_ray

EXAMPLE = Path(__file__).parents[1] / "examples/pipeline"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content + eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant: {% endif %}"
SFT = """\
policy:
  model_name: {model}
  optimizer: {{lr: 1e-2}}
  tokenizer: {{chat_template: "{template}"}}
sft: {{max_num_steps: 2, batch_size: 2}}
data: {{train: train.jsonl}}
logger: {{mlflow: {{trace_period: 0}}}}
"""


def add_sft_recipe(project):
    return project.write("sft.yaml", SFT.format(model=project.recipe().policy.model_name, template=TEMPLATE))


def copy_pipeline(project):
    add_sft_recipe(project)
    project.write("grpo.yaml", "defaults: recipe.yaml\ngrpo: {max_num_steps: 2}\nrecovery: {max_attempts: 1}")
    project.write("test.yaml", "defaults: recipe.yaml")
    return runpy.run_path(shutil.copy(EXAMPLE / "pipeline.py", project.folder))["pipeline"]


@contextmanager
def in_this_process(*faults):
    """Stages and evaluations without Ray. Gives the record of their workers' calls."""
    with without_ray(runtime := Runtime(faults)), mock.patch("stepwell.flows.evaluate.RayCluster", session.RayCluster):
        yield runtime
