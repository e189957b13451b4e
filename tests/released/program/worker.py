import stepwell


class Worker(stepwell.TrainerWorker):
    def __init__(self, setup):
        super().__init__(setup)
        self.lengths = None

    def loss(self, inputs: stepwell.LossInputs):
        self.lengths = inputs.reply_lengths
        columns = [inputs.logprobs, inputs.full_logprobs, inputs.old_logprobs, inputs.sampler_logprobs]
        assert (inputs.reference_logprobs is None) == (inputs.config.reference_policy_kl_penalty == 0)
        assert all(column.shape == (sum(self.lengths),) for column in [*columns, inputs.advantages])
        return super().loss(inputs) - 0.5 * inputs.advantages * inputs.logprobs

    def last_reply_lengths(self):
        return self.lengths

    def whoami(self, prefix, suffix=""):
        return f"{prefix} {self.rank} of {self.world_size} {suffix}"

    def holdings(self):
        parameter = next(self.backend.model.parameters())
        return self.recipe.policy.model_name, type(parameter).__name__, type(self.backend.optimizer).__name__

    def divide(self, by):
        return 1 / by


def score(completion_ids):
    return sum(completion_ids) % 11 / 10
