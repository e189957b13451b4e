"""Chooses the groups to train on, and tags each reply with its advantage. This needs only metadata."""

from stepwell.algorithms.advantages import clip, gdpo_advantages, group_members, grpo_advantages, whiten_by_token
from stepwell.algorithms.shaping import groups_with_spread, scale, shape
from stepwell.algorithms.summaries import generated_lengths
from stepwell.configs.grpo import AdvantageEstimatorConfig
from stepwell.configs.recipe import Recipe
from stepwell.dataplane.meta import KVBatchMeta
from stepwell.tasks.phase import phase
from stepwell.tasks.run import Run
from stepwell.tasks.score import without_metrics


@phase("advantages")
def advantages(run: Run, drawn: KVBatchMeta) -> KVBatchMeta:
    recipe, grpo, batch = run.recipe, run.recipe.grpo, without_metrics(drawn)
    if grpo.use_dynamic_sampling:
        kept = groups_with_unequal_rewards(recipe, drawn)
        chosen = (kept or group_members(drawn.tags["group"]))[: grpo.num_prompts_per_step]
        batch = batch.subset(i for group in chosen for i in group)
        if not kept:  # the journal still gets a batch to show
            return batch.with_tags({"advantage": [None] * len(batch)})
    lengths = generated_lengths(batch.tags, batch.reply_lengths)
    is_cut_off = [reason == "length" for reason in batch.tags["finish_reason"]]
    longest = recipe.policy.generation.max_new_tokens * grpo.max_rollout_turns
    total = recipe.policy.max_total_sequence_length
    rewards = [
        shape(scale(reward, grpo.reward_scaling), length, cut_off, grpo.reward_shaping, min(longest, total - prompt))
        for reward, length, cut_off, prompt in zip(
            batch.tags["reward"], lengths, is_cut_off, batch.prompt_lengths, strict=True
        )
    ]
    batch = batch.with_tags({"reward": rewards})
    values = [
        None if cut and grpo.overlong_filtering else a
        for a, cut in zip(_estimate(recipe, batch), is_cut_off, strict=True)
    ]
    if not recipe.loss_fn.use_kl_in_reward:  # with it, the trainer does the rest, token by token
        if grpo.adv_estimator.name == "reinforce_plus_plus":
            values = whiten_by_token(values, lengths)
        values = [clip(value, grpo.advantage_clip_low, grpo.advantage_clip_high) for value in values]
    return batch.with_tags({"advantage": values})


def groups_with_unequal_rewards(recipe: Recipe, batch: KVBatchMeta) -> list[list[int]]:
    """Each such group's positions in the batch. Rewards are compared after scaling, and before shaping."""
    rewards = [scale(reward, recipe.grpo.reward_scaling) for reward in batch.tags["reward"]]
    return groups_with_spread(rewards, batch.tags["group"])


def _estimate(recipe: Recipe, batch: KVBatchMeta) -> list[float | None]:
    estimator, tags = recipe.grpo.adv_estimator, batch.tags
    if estimator.name == "gdpo":
        weights = {
            dataset: {name: reward.weight for name, reward in zip(env.reward_names, env.rewards, strict=True)}
            for dataset, env in recipe.envs.items()
        }
        scores = {name: tags[f"rewards/{name}"] for each in weights.values() for name in each}
        own_weights, is_scored = [weights[name] for name in tags["dataset"]], [r is not None for r in tags["reward"]]
        return gdpo_advantages(scores, own_weights, tags["group"], estimator, is_scored)
    if estimator.name == "reinforce_plus_plus":
        if not estimator.minus_baseline:
            return list(tags["reward"])
        estimator = AdvantageEstimatorConfig(normalize_rewards=False)
    return grpo_advantages(tags["reward"], tags["group"], estimator)
