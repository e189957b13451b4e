"""Training with Megatron Core, for models that need pipeline or expert parallelism."""

import logging
import warnings

# Megatron reports each optional library that it does without, and its own deprecations, from every rank.
warnings.filterwarnings("ignore", module=r"megatron\.")
logging.getLogger("megatron").setLevel(logging.ERROR)
# And torch remarks on how Megatron uses it.
warnings.filterwarnings("ignore", "`torch.distributed.(all_gather_into|reduce_scatter)_tensor` is deprecated")
warnings.filterwarnings("ignore", "torch.distributed is disabled|The argument order of load has been changed")
logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
