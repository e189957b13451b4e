import json
import math
import pickle
import random
import struct

import numpy as np
import pytest
import torch
import xxhash

from stepwell.dataplane.client import DataPlaneClient
from stepwell.dataplane.codec import Encoded, decode, encode
from stepwell.dataplane.meta import KVBatchMeta, SampleKey
from stepwell.dataplane.stores import shard
from stepwell.dataplane.stores.shard import AlreadyWritten, LocalShards, StoreShard
from stepwell.dataplane.stores.simple import SimpleStore
from stepwell.dataplane.weights import RawTensor, Version, publish_weights, pull_weights
from stepwell.errors import DataLost, RunFailed


@pytest.fixture
def store():
    return SimpleStore.in_this_process()


@pytest.fixture
def client(store):
    return DataPlaneClient(store)


@pytest.fixture
def meta(client):
    client.write_groups(
        {
            "a": {"prompt": ["first"], "ids": [np.arange(2), np.arange(0)]},
            "b": {"prompt": ["second"], "ids": [np.arange(3), np.arange(1)]},
        }
    )
    keys = [SampleKey(prefix, row) for prefix in "ab" for row in (0, 1)]
    return KVBatchMeta(keys, {"prompt": "prompt", "ids": "ids"}, [5, 5, 6, 6], [2, 0, 3, 1], {"group": [0, 0, 1, 1]})


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64", "float16", "float32", "float64"])
def test_jagged_arrays_survive_the_codec(dtype):
    rng = np.random.default_rng(0)
    for _ in range(30):
        shapes = [rng.integers(0, 4, rng.integers(0, 4)) for _ in range(rng.integers(1, 5))]
        rows = [np.asarray(rng.uniform(0, 99, shape)).astype(dtype).T for shape in shapes]
        for ours, theirs in zip(decode(encode(rows), "x"), rows, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("rows", [[], [""], ["naïve \x00 😀", "\ud800"], [{"a": [1, None]}, 2.5, None]])
def test_text_and_json_survive_the_codec(rows):
    assert decode(encode(rows), "x") == rows


def test_nothing_is_pickled():
    for rows in ([np.array([object()])], [object()]):
        with pytest.raises(TypeError):
            encode(rows)


def test_any_cut_or_flipped_bit_is_noticed():
    value = encode([np.arange(3), np.arange(2)])
    damaged = [value[:size] for size in range(len(value))] + [value + b"\0"]
    damaged += [
        value[:i] + bytes([value[i] ^ 1 << bit]) + value[i + 1 :] for i in range(len(value)) for bit in range(8)
    ]
    for bad in damaged:
        with pytest.raises(DataLost, match="the-key"):
            decode(bad, "the-key")


@pytest.mark.parametrize(
    "header",
    [
        {"arrays": [["<f4", [10**12]]]},
        {"arrays": [["<f4", [-1]]]},
        {"arrays": [["<f4", [1]]]},
        {"arrays": [["|O", [1]]]},
        {"tensors": [["load", [2]]]},
        {"vectors": ["<f4", [3, -1]]},
        {"vectors": ["<f4", [3]]},
        {"vectors": ["|O", [1]]},
        {"vectors": ["<f4", []]},
        {"json": 1},
        [],
    ],
)
def test_a_header_that_does_not_describe_its_bytes_is_refused_whatever_the_checksum(header):
    value = Encoded([np.zeros(2, "f4")])
    value._header = json.dumps(header).encode()
    value.size = 16 + len(value._header) + 8
    with pytest.raises(DataLost, match="the-key is damaged"):
        decode(value.write(np.empty(value.size, np.uint8)), "the-key")


@pytest.mark.parametrize("length", [0, 5, 100_003])
@pytest.mark.parametrize("stride", [1, 2, -1])
def test_the_stored_bytes_are_the_documented_layout_for_short_long_and_strided_rows(length, stride):
    rows = [np.arange(n, dtype="<i4")[::stride] for n in (length, 3, 2 * length)]
    header = f'{{"vectors":["<i4",{[len(row) for row in rows]}]}}'.encode()
    header += b" " * (-len(header) % 16)
    body = header + b"".join(row.tobytes() for row in rows)
    assert encode(rows) == b"SWC\x01" + struct.pack("<IQ", len(header), xxhash.xxh3_64_intdigest(body)) + body


def test_a_stream_over_several_shards_fetches_each_value_only_when_it_is_needed(monkeypatch):
    client = DataPlaneClient(SimpleStore(LocalShards(StoreShard(2**30) for _ in range(3))))
    for number in range(12):
        client.put({str(number): [np.full(2**16, number)]}, by_reference=True)
    fetched = []
    monkeypatch.setattr(shard._LocalRef, "read", lambda ref: fetched.append(ref) or ref.content)
    seen = [(row[0], len(fetched)) for (row,) in client.stream([str(number) for number in range(12)])]
    assert seen == [(number, number + 1) for number in range(12)]


def test_an_oversized_value_is_refused_before_it_is_copied(client):
    with pytest.raises(RunFailed, match=r"huge has 2\.0 GiB"):
        client.put({"huge": [np.zeros(2**20, "u1")] * 2048})


def test_jagged_tensors_of_mixed_types_survive_the_codec():
    rng = random.Random(0)
    dtypes = [torch.bool, torch.int8, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.float64]
    for _ in range(100):
        shapes = [[rng.randrange(4) for _ in range(rng.randrange(4))] for _ in range(rng.randint(1, 4))]
        rows = [torch.arange(math.prod(shape)).view(shape).to(rng.choice(dtypes)).transpose(0, -1) for shape in shapes]
        found = decode(encode(rows), "x")
        assert [(t.dtype, t.shape, t.tolist()) for t in found] == [(t.dtype, t.shape, t.tolist()) for t in rows]


def test_a_read_fetches_only_its_samples_groups_and_named_columns(client, meta):
    client.take_traffic()
    assert client.read(meta.subset([3]), ["prompt"]) == [{"prompt": "second"}]
    assert client.take_traffic()["keys"] == 1
    assert [len(sample["ids"]) for sample in client.read(meta, ["ids"])] == list(meta.reply_lengths)
    with pytest.raises(KeyError, match="no column logprobs"):
        client.read(meta, ["logprobs"])


def test_keys_are_write_once_and_a_new_attempt_takes_new_ones(client, meta):
    client.write_column(meta, "note@1", list("wxyz"))
    with pytest.raises(AlreadyWritten, match="already written"):
        client.write_column(meta, "note@1", list("WXYZ"))
    client.write_column(meta, "note@2", list("WXYZ"))
    first, second = meta.with_column("note", "note@1"), meta.with_column("note", "note@2")
    assert [client.read(each, ["note"])[3]["note"] for each in (first, second)] == ["z", "Z"]


def test_meta_is_immutable_and_its_parts_join_again(meta):
    tagged = meta.with_tags({"reward": [1, 2, 3, 4]})
    joined = pickle.loads(
        pickle.dumps(KVBatchMeta.concat([tagged.subset(range(2, len(tagged))), tagged.subset([1, 0])]))
    )
    assert (joined.tags["reward"], joined.reply_lengths) == ((3, 4, 2, 1), (3, 1, 0, 2))
    assert "reward" not in meta.tags
    with pytest.raises(AttributeError):
        meta.keys = ()
    with pytest.raises(TypeError):
        meta.tags["group"] = ()
    with pytest.raises(ValueError, match="1 values for 4 samples"):
        meta.with_tags({"reward": [1]})
    with pytest.raises(ValueError, match="same columns and tags"):
        KVBatchMeta.concat([meta, tagged])


@pytest.mark.parametrize("bucket_bytes", [1, 7, 64, 10_000])
def test_weights_travel_in_bounded_buckets_by_version(client, store, bucket_bytes):
    rng = random.Random(0)
    tensors = [RawTensor(f"w{n}", "uint8", (n,), np.frombuffer(rng.randbytes(n), np.uint8)) for n in (64, 0, 3, 200)]
    publish_weights(client, "w", Version(3, "abc"), tensors, bucket_bytes)
    pulled = list(pull_weights(client, "w", Version(3, "abc")))
    assert [(t.name, t.shape, t.data.tobytes()) for t in pulled] == [
        (t.name, t.shape, t.data.tobytes()) for t in tensors
    ]
    assert sum(map(len, client.get(["w/0"])[0])) <= bucket_bytes
    with pytest.raises(DataLost, match="drifted"):
        list(pull_weights(client, "w", Version(3, "drifted")))
