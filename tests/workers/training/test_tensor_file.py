import io

import torch
from safetensors.torch import save

from stepwell.workers.training.snapshot import Staging
from stepwell.workers.training.torch.tensor_file import _DTYPES, write_safetensors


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
