"""Rows and recipes for the tests of SFT and DPO."""

from tests.project import Project

RECIPE = """\
policy: {{model_name: {model}, optimizer: {{lr: 1e-2, eps: 1e-3}}}}
{kind}: {{max_num_steps: 4, batch_size: 2, val_period: 2}}
data: {{train: train.jsonl, validation: train.jsonl}}
checkpointing: {{save_period: 2}}
recovery: {{backoff_s: 0}}
logger: {{mlflow: {{trace_period: 0}}}}
"""
WITH_REWARDS = "env.rewards=[rewards.py:score]", "policy.generation.max_new_tokens=4"


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


ROWS = {
    "sft": [
        {"messages": [user(f"What is {i} + {i}?"), assistant(f"It is {2 * i}."), *[user("So?"), assistant("Yes")] * i]}
        for i in range(5)
    ],
    # Two pairs have the same prompt.
    "dpo": [
        {
            "prompt": [user(f"What is {i % 4} + 1?")],
            "chosen": [assistant(f"It is {i + 1}" + "." * i)],
            "rejected": [assistant("No idea" + "?" * (9 - 2 * i))],
        }
        for i in range(5)
    ],
}


def offline_project(folder, model, kind, rows=None):
    project = Project(folder, model)
    project.write("recipe.yaml", RECIPE.format(model=model, kind=kind))
    project.write_rows("train.jsonl", rows or ROWS[kind])
    return project
