"""Weight files in formats that torch cannot load safely.

`fixtures/sapiens1-torchscript.tar.xz` holds TorchScript archives from torch 2.11, with Meta's parameter names
and small random weights. Its `expected.json` has the outputs of Meta's own classes (facebookresearch/sapiens
at 3e829ac) with those weights.
"""

import json
import os
import pickle
import zipfile

import pytest
import torch

from annotate.annotators.sapiens.sapiens1 import load_sapiens1
from tiktok3k.errors import CorruptDataError
from tiktok3k.models.download import get_model_revision
from tiktok3k.models.weight_files import read_checkpoint


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("task", ["pose", "seg", "depth", "normal"])
def test_sapiens1_matches_reference_outputs(sapiens1_weights, task):
    expected = json.loads((sapiens1_weights / "expected.json").read_text())[task]
    network = load_sapiens1(sapiens1_weights / f"sapiens-{task}-1b-torchscript")
    output = network(torch.arange(3 * 256 * 192.0).mul(0.37).sin().view(1, 3, *network.input_size))
    assert list(output.shape) == expected["shape"]
    assert output.flatten()[:: output.numel() // 16 + 1].tolist() == pytest.approx(
        expected["values"], abs=1e-3
    )


def test_sapiens1_revision_matches_release_0_1_0(sapiens1_weights):
    assert get_model_revision(sapiens1_weights / "sapiens-pose-1b-torchscript") == "7a872367f47254b5"


def test_torchscript_archive_cannot_run_code(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt2", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps(Payload(tmp_path / "created")))
    with pytest.raises(CorruptDataError, match="mkdir"):
        load_sapiens1(tmp_path)
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("is_zip", [False, True])
def test_read_checkpoint_accepts_zip_and_legacy_formats(tmp_path, is_zip):
    checkpoint = {"epoch": 3, "state_dict": torch.nn.BatchNorm2d(2).state_dict(keep_vars=True)}
    torch.save(checkpoint, tmp_path / "weights.pth", _use_new_zipfile_serialization=is_zip)
    torch.testing.assert_close(read_checkpoint(tmp_path / "weights.pth"), checkpoint)


@pytest.mark.parametrize("file_format", ["zip", "legacy", "pickle"])
def test_checkpoint_cannot_run_code(tmp_path, file_format):
    payload, path = Payload(tmp_path / "created"), tmp_path / "weights.pth"
    if file_format == "pickle":
        path.write_bytes(pickle.dumps(payload))
    else:
        torch.save(payload, path, _use_new_zipfile_serialization=file_format == "zip")
    with pytest.raises(pickle.UnpicklingError):
        read_checkpoint(path)
    assert not payload.path.exists()
