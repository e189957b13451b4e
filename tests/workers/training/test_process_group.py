import subprocess
import sys

import pytest

RANK = """
import sys, time, torch
from torch.distributed import all_reduce, init_device_mesh
from stepwell.workers.training import process_group

rank = int(len(sys.argv) > 1)
port = int(sys.argv[1]) if rank else process_group.host_rendezvous("127.0.0.1")
print(port, flush=True)
input()
process_group.join(("127.0.0.1", port), "127.0.0.1", rank, 2, timeout_s=5)
group = init_device_mesh("cpu", (1, 2)).get_group(1)
if rank:
    time.sleep(600)
all_reduce(torch.zeros(1), group=group)
"""


@pytest.mark.slow
def test_the_collective_timeout_also_holds_in_the_groups_of_a_device_mesh():
    def start(*arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        ranks.append(subprocess.Popen([sys.executable, "-c", RANK, *arguments], text=True, **pipes))
        return ranks[-1].stdout.readline().strip()

    ranks = []
    try:
        start(start())
        for rank in ranks:  # both have imported torch, which can take longer than the timeout
            print(file=rank.stdin, flush=True)
        assert "Timed out waiting 5000ms for recv" in ranks[0].communicate(timeout=60)[1]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
