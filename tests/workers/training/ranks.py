"""Rank processes that start once and serve many tests.

def work(folder):  # at the top level of a module, so that the ranks can import it
    return dist.get_rank()

assert run_on_ranks(2, work, folder) == [0, 1]
"""

import atexit
import multiprocessing
import os
import pickle
import tempfile
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

DEADLINE = 120
_PRELOADED = ["stepwell.workers.training.torch.backend", "transformers.models.llama.modeling_llama", "peft", "pytest"]
_pools = {}


def run_on_ranks(count, function, *args, **kwargs):
    """Calls `function` on every rank of a default process group of `count`, and returns the results by rank."""
    if count not in _pools:
        _pools[count] = _Pool(count)
    try:
        return _pools[count].run(function, args, kwargs)
    except BaseException:
        # The other ranks may be waiting in a collective.
        _pools.pop(count).close()
        raise


@atexit.register
def close_pools():
    while _pools:
        _pools.popitem()[1].close()


class _Pool:
    def __init__(self, count):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self._folder = tempfile.TemporaryDirectory(prefix="stepwell-ranks-")
        self._pipes, self._processes = [], []
        for rank in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, count, self._folder.name, theirs), daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, function, args, kwargs):
        # Plain pickle, because that of multiprocessing would move tensors into shared memory.
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps((function, args, kwargs)))
        results = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = wait(waiting, DEADLINE)
            assert ready, f"ranks {[self._pipes.index(pipe) for pipe in waiting]} hang"
            for pipe in ready:
                failure, results[pipe] = pickle.loads(pipe.recv_bytes())
                assert failure is None, f"rank {self._pipes.index(pipe)} failed:\n{failure}"
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def _serve(rank, count, folder, pipe):
    # With too few GPUs for one each, the ranks run on the CPU.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [str(gpu) for gpu in range(torch.cuda.device_count())]
    os.environ.update(CUDA_VISIBLE_DEVICES=gpus[rank] if len(gpus) >= count else "")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):
        # With more ranks than cores, gloo's polling thread preempts the thread whose lock it then spins on.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=dist.FileStore(f"{folder}/store", count), rank=rank, world_size=count)
    while True:
        try:
            message = pipe.recv_bytes()
        except EOFError:
            return
        try:
            function, args, kwargs = pickle.loads(message)
            reply = pickle.dumps((None, function(*args, **kwargs)))
        except BaseException:
            reply = pickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(reply)
