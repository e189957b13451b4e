"""A trainer worker with a method and a loss of its own.

To train a whole run with it: stepwell train quickstart policy.worker_extension_cls=worker.py:ResearchWorker
"""

import torch

import stepwell


class ResearchWorker(stepwell.TrainerWorker):
    def loss(self, inputs: stepwell.LossInputs) -> torch.Tensor:
        """REINFORCE, with less weight on the tokens that the policy is already sure of."""
        doubt = 1 - inputs.logprobs.detach().exp()
        return -inputs.advantages * inputs.logprobs * doubt

    def count_parameters(self, containing: str = "") -> int:
        """Those that this rank holds."""
        chosen = [tensor for name, tensor in self.backend.model.named_parameters() if containing in name]
        return sum((tensor.to_local() if hasattr(tensor, "to_local") else tensor).numel() for tensor in chosen)
