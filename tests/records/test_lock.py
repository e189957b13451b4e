import errno
import fcntl
import subprocess
import sys

import pytest

from stepwell.errors import BadInput
from stepwell.records import lock

ASK = """
import fcntl, pathlib, sys
from stepwell.records import lock
fcntl.flock = getattr(fcntl, sys.argv[2])
print(lock.is_held(file := pathlib.Path(sys.argv[1])), lock.is_held(file, shared=True))
"""


@pytest.fixture(params=["flock", "lockf"], ids=["local", "NFS"])
def seen_from_outside(request, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", getattr(fcntl, request.param))
    return lambda file: subprocess.check_output([sys.executable, "-c", ASK, file, request.param], text=True).strip()


def test_an_exclusive_lock_outlasts_its_own_process_asking_for_it(tmp_path, seen_from_outside):
    file = tmp_path / "lock"
    with lock.holding(file):
        assert lock.is_held(file) and lock.is_held(file, shared=True)
        with pytest.raises(lock.Taken), lock.holding(file):
            pass
        assert seen_from_outside(file) == "True True"
    assert seen_from_outside(file) == "False False" and not lock.is_held(file, shared=True)


def test_a_shared_lock_lasts_until_its_last_holder_leaves(tmp_path, seen_from_outside):
    file = tmp_path / "lock"
    with lock.holding(file, shared=True):
        with lock.holding(file, shared=True):
            assert lock.is_held(file, shared=True) and not lock.is_held(file)
        assert seen_from_outside(file) == "False True"
    assert seen_from_outside(file) == "False False"


def test_a_file_system_without_locks_is_named(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(BadInput, match=f"can't lock {tmp_path}/lock: .* Mount it"), lock.holding(tmp_path / "lock"):
        pass
