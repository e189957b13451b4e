"""Decides which database an embedded Prefect server opens. Imports no Prefect, so that it can run beside that import.

The database is only a view of the runs. A damaged one is set aside, and one that can't be used or replaced gives way
to a temporary one.
"""

import fcntl
import sqlite3
import time
from contextlib import ExitStack, closing, suppress
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from stepwell.records import lock

JOURNAL_MODE = "PERSIST"
"""Prefect's choice, a write-ahead log, needs memory that all users of the database share, and so a single host.

A rollback journal needs only file locks. This kind is never deleted or truncated, so that a host's stale cache of
an NFS folder can't hide the journal of a transaction that another host left unfinished.
"""
_SUFFIXES = ("-wal", "-shm", "-journal", "")
_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
_INACCESSIBLE = (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM, sqlite3.SQLITE_FULL)


class Database(BaseModel):
    file: Path
    is_temporary: bool = False
    news: str = ""
    """What was wrong with the home's database, and what was done or is to be done about it."""


class _Damaged(Exception):
    """The message is the cause."""


class _Unusable(Exception):
    """The message is the rest of a sentence about the file, and the remedy."""


def startup_lock(folder: Path) -> FileLock:
    """Servers share the database in `folder`, but only one at a time may check, replace or migrate it."""
    return FileLock(folder / "starting.lock")


def open_database(folder: Path, scratch: Path, serving: ExitStack) -> Database:
    """Until `serving` closes, no other server on any host replaces the database."""
    file, news = folder / "prefect.db", ""
    with startup_lock(folder):
        try:
            is_in_use = lock.is_held(folder / "serving.lock", shared=True) or _is_open_in_wal_mode(file)
            try:
                _check(file, thoroughly=not is_in_use)
            except _Damaged as cause:
                if is_in_use:
                    raise _Unusable(
                        f"is damaged ({cause}). It is rebuilt once the `stepwell up` or runs that use it have ended."
                    ) from None
                news = (
                    f"{file} was damaged ({cause}), and is rebuilt without earlier runs' pages and what was changed "
                    f"in the UI. The damaged one is in {_set_aside(file)}."
                )
        except _Unusable as reason:
            return Database(file=scratch / file.name, is_temporary=True, news=f"{file} {reason}")
        serving.enter_context(lock.holding(folder / "serving.lock", shared=True))
    return Database(file=file, news=news)


def remove_side_files(file: Path) -> None:
    """SQLite would apply the journal of a deleted database to a new one of the same name."""
    for suffix in filter(None, _SUFFIXES):
        Path(f"{file}{suffix}").unlink(missing_ok=True)


def _check(file: Path, *, thoroughly: bool) -> None:
    """Raises `_Damaged` or `_Unusable`. Checking `thoroughly` reads every page, and blocks a live server's writes."""
    if not file.exists():
        return
    if _is_open_in_wal_mode(file):
        raise _Unusable("is open in an earlier stepwell, or another program, in a mode that can't be shared. End that.")
    try:
        with closing(sqlite3.connect(file, timeout=60, isolation_level=None)) as connection:
            revisions = [str(row[0]) for row in connection.execute("SELECT version_num FROM alembic_version")]
            if thoroughly and connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise _Damaged("it fails SQLite's integrity check")
            if not revisions:
                raise _Damaged("it has no version")
            if not all(map(_is_known, revisions)):
                raise _Unusable(
                    "was written by a newer Prefect than this one. Upgrade Prefect, or set another STEPWELL_HOME."
                )
            connection.execute(f"PRAGMA journal_mode = {JOURNAL_MODE}")
    except UnicodeDecodeError:
        raise _Damaged("its schema is unreadable") from None
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in (*_INACCESSIBLE, sqlite3.SQLITE_IOERR):
            raise _Unusable(f"can't be used ({error}). Check its permissions and its disk.") from None
        if code in _BUSY:
            raise _Unusable("stays locked by another process. End or continue that one.") from None
        raise _Damaged(str(error).partition("\n")[0][:80]) from None


def _is_open_in_wal_mode(file: Path) -> bool:
    """Whether a server that ignores our locks has it open. A WAL connection keeps a lock on the database itself."""
    with suppress(OSError), file.open("r+b") as stream:
        if stream.read(20)[18:] == b"\x01\x01":  # the header's mark of a rollback journal
            return False
        try:
            fcntl.lockf(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return True
    return False


def _is_known(revision: str) -> bool:
    """Whether the installed Prefect has this migration. Its private scripts are read as text, to avoid its import."""
    prefect = find_spec("prefect")
    assert prefect and prefect.origin
    scripts = Path(prefect.origin).with_name("server").glob("database/_migrations/versions/sqlite/*.py")
    return any(f'\nrevision = "{revision}"' in script.read_text() for script in sorted(scripts, reverse=True))


def _set_aside(file: Path) -> Path:
    """Moves the database's files to a new folder. It goes last itself, so that after a kill it is found again."""
    aside = file.with_name(f"damaged-{time.strftime('%Y%m%d-%H%M%S')}")
    aside.mkdir(exist_ok=True)
    for suffix in _SUFFIXES:
        with suppress(FileNotFoundError):
            Path(f"{file}{suffix}").rename(aside / f"{file.name}{suffix}")
    return aside
