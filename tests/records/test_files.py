import random

import xxhash

from stepwell.records import files


def test_a_hashed_file_has_its_bytes_and_their_digest_however_the_writes_are_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_WRITE_BACK_BYTES", 1000)
    pieces = [random.Random(size).randbytes(size) for size in (0, 7, 999, 1000, 25_001, 3)]
    with files.hashed_file(tmp_path / "file") as stream:
        assert [stream.write(piece) for piece in pieces] == list(map(len, pieces))
    assert (tmp_path / "file").read_bytes() == b"".join(pieces)
    assert (
        stream.hash.hexdigest() == xxhash.xxh3_128_hexdigest(b"".join(pieces)) == files.file_digest(tmp_path / "file")
    )
