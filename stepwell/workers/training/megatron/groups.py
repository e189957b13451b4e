"""Megatron's process groups. They are global, so a process has one layout at a time."""

from functools import lru_cache

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection

from stepwell.configs.policy import ParallelConfig
from stepwell.workers.training.collectives import ensure_process_group


def join_groups(parallel: ParallelConfig, device: torch.device) -> ProcessGroupCollection:
    """The process groups for this layout. All ranks call this together."""
    ensure_process_group(parallel.ranks, device)
    return _groups(parallel, dist.group.WORLD)


@lru_cache(maxsize=1)
def _groups(parallel: ParallelConfig, world: dist.ProcessGroup) -> ProcessGroupCollection:
    if parallel_state.is_initialized():
        parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=parallel.tensor,
        pipeline_model_parallel_size=parallel.pipeline,
        context_parallel_size=parallel.context,
        expert_model_parallel_size=parallel.expert,
        # Innermost first. With context or expert parallelism, Megatron insists on the pipeline being outermost.
        order="tp-cp-ep-dp-pp" if parallel.context * parallel.expert > 1 else "tp-cp-pp-ep-dp",
    )
    # Nothing is random, but sequence parallelism and recomputation switch between these generators.
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    return ProcessGroupCollection.use_mpu_process_groups()
