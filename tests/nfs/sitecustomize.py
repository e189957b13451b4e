"""On the PYTHONPATH, this makes `flock` an `fcntl` lock on the whole file, as NFS does."""

import fcntl

fcntl.flock = fcntl.lockf
