"""What is particular to NeMo RL's recipes for SFT, DPO and distillation."""

import math
import re

from stepwell.configs.nemo.draft import Draft

_TEACHER_LAYOUT = {
    "tensor": ("tensor_parallel_size", "tensor_model_parallel_size"),
    "pipeline": ("pipeline_model_parallel_size",),
    "context": ("context_parallel_size",),
    "expert": ("expert_model_parallel_size",),
}
_SAMPLED_KL = "the loss is the reverse KL, estimated from the sampled tokens and not from the teacher's top k"


def offline(draft: Draft) -> None:
    """SFT's and DPO's validation and special tokens."""
    section = draft.kind
    if draft.get(f"{section}.val_period", 0) < 0:
        draft.put(f"{section}.val_period", 0)
    batches = draft.take(f"{section}.val_batches", 0)
    size = draft.take(f"{section}.val_global_batch_size", draft.get(f"{section}.batch_size", 1))
    if batches > 0:
        draft.put(f"{section}.max_val_samples", batches * size, f"{section}.val_batches")
    if (adds := draft.take("data.add_bos")) is not None:
        is_own = "policy.tokenizer.chat_template" in draft.ours
        draft.note("data.add_bos", adds, "the chat template alone decides", changes_training=is_own or not adds)


def offline_metric(name: str) -> str:
    """NeMo RL's metric without the name of its validation set, and with DPO's accuracy as it is called here."""
    name = re.sub(r"^(val:)?(val_|validation-.*_(?=loss$|accuracy$))", "val:", name)
    return name.replace("val:accuracy", "val:preference_accuracy")


def distillation(draft: Draft) -> None:
    """Call it after the policy's layout is known."""
    teacher = draft.take_section("teacher")
    if not isinstance(name := teacher.pop("model_name", None), str) or not name:
        draft.note("teacher.model_name", name, "name the teacher in place of TEACHER", changes_training=True)
        name = "TEACHER"
    draft.put("distillation.teacher", str(draft.find(name) or name) if name.startswith(".") else name)
    _teacher_layout(draft, teacher)
    if (precision := teacher.pop("precision", None)) not in (None, draft.get("policy.precision", precision)):
        draft.note("teacher.precision", precision, "the teacher has the policy's precision", changes_training=True)
    if teacher:
        reason = "but for its name and layout, the teacher runs with the policy's settings"
        draft.note("teacher", sorted({key.partition(".")[0] for key in teacher}), reason, changes_training=False)
    kind = draft.take("loss_fn.kl_type")
    draft.note("loss_fn.kl_type", kind, _SAMPLED_KL, changes_training=True)
    if (weight := draft.take("loss_fn.mixed_kl_weight")) is not None:
        draft.note("loss_fn.mixed_kl_weight", weight, "there is no forward KL", changes_training=kind == "mixed")


def _teacher_layout(draft: Draft, teacher: dict[str, object]) -> None:
    """As many replicas as fill the trainer's GPUs."""
    engines = (f"{name}_cfg" for name in ("megatron", "automodel", "dtensor"))
    engine = next((name for name in engines if teacher.get(f"{name}.enabled")), None)
    for ours, names in _TEACHER_LAYOUT.items():
        for key in (f"{engine}.{name}" for name in names):
            draft.put(f"distillation.parallel.{ours}", teacher.pop(key, None), f"teacher.{key}")

    def ranks(section: str, *names: str) -> int:
        return math.prod(int(draft.get(f"{section}.parallel.{name}", 1)) for name in names)

    shards = "tensor", "pipeline", "context"
    replicas = ranks("policy", "data", *shards) // ranks("distillation", *shards)
    draft.put("distillation.parallel.data", max(1, replicas), "cluster.gpus_per_node")
