"""The tensors of one rank of the Megatron backend, with its own layers. Transformer Engine's keep less."""

from stepwell.configs.policy import ParallelConfig, PolicyConfig
from stepwell.workers.memory.rank import RankMemory, compute_bytes, largest, logit_bytes
from stepwell.workers.memory.shape import ModelShape


def stage_of(parallel: ParallelConfig, rank: int) -> int:
    """The rank's pipeline stage, in the order that `join_groups` gives Megatron."""
    if parallel.context * parallel.expert > 1:
        return rank * parallel.pipeline // parallel.ranks
    return rank // parallel.tensor % parallel.pipeline


def megatron_rank(policy: PolicyConfig, shape: ModelShape, tokens: int, stage: int, *, trains: bool) -> RankMemory:
    """`tokens` are those of a micro-batch. They are taken to spread evenly over the experts."""
    parallel, size = policy.parallel, compute_bytes(policy)
    is_first, is_last = stage == 0, stage == parallel.pipeline - 1
    head = shape.head / parallel.tensor
    ends = (is_first or is_last) if shape.is_tied else is_first + is_last
    dense = (shape.inside_layers - shape.experts) / parallel.pipeline / parallel.tensor + ends * head
    experts = shape.experts / parallel.pipeline / parallel.tensor / parallel.expert

    split_tokens = tokens / parallel.context / parallel.tensor
    stream = shape.hidden * (split_tokens if parallel.sequence else tokens / parallel.context)
    mlp = size * split_tokens * shape.mlp
    routed = size * tokens / parallel.context * shape.experts_per_token * shape.hidden
    logits = min(policy.logprob_chunk_size, tokens) * shape.vocabulary / parallel.tensor * is_last
    logits *= logit_bytes(policy, trains=trains) + 4 * (parallel.tensor > 1)
    if not trains:
        in_layer = {"activations": 5 * mlp + 4 * routed + 4 * size * stream}
        return RankMemory(size * (dense + experts), 0, largest(in_layer, {"activations": 8 * stream, "logits": logits}))

    queries, keys = shape.heads * shape.head_size, shape.key_heads * shape.head_size
    layer = shape.norms * stream * (8 + size) + routed + mlp * (6 if experts else 5)
    layer += split_tokens * (size * (3 * queries + 2 * keys) + 8 * (queries + keys) * shape.has_head_norms)
    recomputes = bool(policy.activation_checkpointing)
    # A stage starts one micro-batch for each later stage before its first backward pass.
    saved = (size * stream if recomputes else layer) * shape.layers / parallel.pipeline * (parallel.pipeline - stage)
    temporaries = 4 * routed if experts else 2 * mlp + 2 * size * shape.hidden * shape.mlp / parallel.tensor
    working = largest(
        {"activations": saved + recomputes * layer + temporaries},
        {"activations": saved + is_last * 12 * stream, "logits": logits},
        {"activations": saved + is_last * 12 * stream, "logits": logits / 6, "head gradient": size * head * bool(ends)},
    )
    # The optimizer is spread over the ranks that hold the same weights. In float32, those are its masters too.
    share = (dense + experts * parallel.expert) / (parallel.replicas * parallel.context)
    weights = size * (dense + experts) + 4 * share * (size < 4)
    return RankMemory(weights, 8 * share, {"gradients": 4 * (dense + experts)} | working, 12 * share)
