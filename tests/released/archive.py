"""What release 0.1.0 wrote. See `write.py`."""

import json
import shutil
import tarfile
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

ARCHIVE = Path(__file__).with_name("0.1.0.tar.xz")
NAMES = Path(__file__).with_name("0.1.0.json")
# Journals and databases hold absolute paths. So that not a byte is changed, they go back to where they were written.
ROOT = Path("/tmp/stepwell-0.1.0")


def released_names():
    return json.loads(NAMES.read_text())


@contextmanager
def unpacked():
    with FileLock(f"{ROOT}.lock"):
        shutil.rmtree(ROOT, ignore_errors=True)
        ROOT.mkdir(mode=0o700)
        try:
            with tarfile.open(ARCHIVE) as archive:
                archive.extractall(ROOT, filter="data")
            yield ROOT
        finally:
            shutil.rmtree(ROOT, ignore_errors=True)
