import io

import pytest
import torch
from safetensors.torch import save

from stepwell.workers.training.snapshot import Staging
from stepwell.workers.training.torch import loan
from stepwell.workers.training.torch.tensor_file import _DTYPES, read_safetensors, write_safetensors


def test_staged_tensors_are_written_as_the_bytes_that_safetensors_gives():
    tensors = {f"größe.{dtype}": torch.arange(15).view(3, 5).to(dtype).T for dtype in _DTYPES}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 4), "Z": torch.ones(2, requires_grad=True)}
    metadata, stream = {"parts": '{"a": [[1], [0]]}'}, io.BytesIO()
    write_safetensors(stream, Staging().copy(tensors), metadata)
    assert stream.getvalue() == save({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, metadata)


def test_a_staged_copy_is_contiguous_and_leaves_the_original_free_to_change_or_be_parked():
    tensor = torch.arange(6.0).view(2, 3).clone()
    copy = Staging().copy({"a": tensor.T})["a"]
    tensor.untyped_storage().resize_(0)
    assert copy.is_contiguous() and copy.tolist() == [[0, 3], [1, 4], [2, 5]]


def test_lent_tensors_are_written_as_they_were_and_only_the_unwritten_are_copied(monkeypatch):
    monkeypatch.setattr(loan, "_PIECE_BYTES", 16)
    live, lender = {name: torch.randn(3, 4) for name in "abc"}, loan.Loan()
    expected, lent = save(live, {"format": "pt"}), lender.lend(live)
    assert all(lent[name].data_ptr() == live[name].data_ptr() for name in live)
    clone, copied = torch.Tensor.clone, []
    monkeypatch.setattr(torch.Tensor, "clone", lambda tensor: copied.append(tensor.data_ptr()) or clone(tensor))

    class UpdatedMeanwhile(io.BytesIO):
        writes = 0

        def write(self, data):
            self.writes += 1
            if self.writes == 5:  # the header, all three pieces of a, and the first of b
                lender.recall()
                for tensor in live.values():
                    tensor.zero_()
            return super().write(data)

    write_safetensors(stream := UpdatedMeanwhile(), lent, {"format": "pt"}, lender.read)
    assert stream.getvalue() == expected and copied == [live["c"].data_ptr(), live["b"].data_ptr()]


@pytest.mark.parametrize("mask", [0x01, 0xFF])
def test_a_file_is_read_as_safetensors_wrote_it_and_no_damage_raises(mask):
    def read(data):
        return read_safetensors(io.BytesIO(data), len(data))

    tensors = {"b": torch.randn(3, 5), "a": torch.tensor(2.0), "c": torch.randn(2)}
    whole = save(tensors, {"format": "pt"})
    torch.testing.assert_close(read(whole), tensors, rtol=0, atol=0)
    assert not any(map(read, (b"", whole[:-1], whole + b" ", save({"a": torch.ones(2, dtype=torch.int32)}))))
    for i in range(len(whole)):
        found = read(whole[:i] + bytes([whole[i] ^ mask]) + whole[i + 1 :])
        assert sum(each.numel() for each in found.values()) in (0, 18)
