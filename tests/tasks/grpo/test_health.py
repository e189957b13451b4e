from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from stepwell.configs.loader import load_recipe
from stepwell.records.no_signal import NoSignal
from stepwell.tasks.grpo.health import refuse_a_run_without_signal

LEARNT = {"train/zero_signal_groups": 0.5, "train/grad_norm": 2}
FLAT = {"train/zero_signal_groups": 1, "train/grad_norm": 0}
ONLY_A_GRADIENT = FLAT | {"train/grad_norm": 1e-3}


@pytest.mark.parametrize(
    ("steps", "forked_at", "overrides", "cause"),
    [
        ([], None, [], None),
        ([FLAT, LEARNT, FLAT], None, [], None),
        ([FLAT, {}], None, [], None),  # a damaged record proves nothing
        ([LEARNT, FLAT], 1, [], "unequal rewards"),
        ([ONLY_A_GRADIENT], None, ["loss_fn.reference_policy_kl_penalty=0.1"], "unequal rewards"),
        ([ONLY_A_GRADIENT], None, ["policy.worker_extension_cls=mine.Worker"], None),
        ([FLAT | {"train/truncation_rate": 1}], None, ["grpo.overlong_filtering=true"], "max_new_tokens"),
    ],
)
def test_a_run_needs_one_step_of_its_own_with_a_signal(steps, forked_at, overrides, cause):
    journal = SimpleNamespace(
        header=lambda: SimpleNamespace(parent=forked_at and SimpleNamespace(step=forked_at)),
        commits=SimpleNamespace(last_number=lambda: len(steps)),
        metrics_of=lambda step: steps[step - 1],
    )
    with pytest.raises(NoSignal, match=cause) if cause else nullcontext():
        refuse_a_run_without_signal(journal, load_recipe("quickstart", overrides))
