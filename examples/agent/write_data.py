"""Writes train.jsonl and validation.jsonl, which have no name in common."""

import json
import random
from pathlib import Path

NAMES = {
    "train": "Alice Anna Bob Carl Clara David Emma Frank Grace Henry Jack Julia Kate Lucy Maria Nick Paul Sarah Tom",
    "validation": "Adam Chloe Diana Eric Fiona George Helen Ivan Laura Oscar Peter Ruth",
}
JOBS = ["cook", "nurse", "driver", "lawyer", "teacher", "pilot", "baker", "guard"]
QUESTIONS = {"age": "How old is the {}?", "room": "Which room is the {} in?"}

for split, count in (("train", 240), ("validation", 64)):
    rng, lines = random.Random(split), []
    for _ in range(count):
        names, jobs = rng.sample(NAMES[split].split(), 2), rng.sample(JOBS, 2)
        facts = [{"age": rng.randrange(20, 70), "room": rng.randrange(100, 1000)} for _ in names]
        who, what = rng.randrange(2), rng.choice(list(QUESTIONS))
        question = QUESTIONS[what].format(jobs[who])
        row = {
            "prompt": f"The {jobs[0]} is {names[0]} and the {jobs[1]} is {names[1]}. {question}",
            "answer": str(facts[who][what]),
            "person": names[who],
            "directory": {
                name: "age {age}, room {room}.".format(**own) for name, own in zip(names, facts, strict=True)
            },
        }
        lines.append(json.dumps(row) + "\n")
    Path(__file__).with_name(f"{split}.jsonl").write_text("".join(lines))
