import argparse
import collections
import functools
import gzip
import io
import os
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from rnnserve.api.errors import CheckpointError
from rnnserve_export.readers.checkpoint import read_checkpoint_file
from rnnserve_export.readers.tensor_names import named_tensors

TYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.bool]


class Touch:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture(params=["zip", "legacy"])
def save(request, tmp_path):
    def write(content, **options):
        path = tmp_path / "model.pt"
        torch.save(content, path, _use_new_zipfile_serialization=request.param == "zip", **options)
        return path

    return write


def content(path):
    return read_checkpoint_file(path).content


def test_every_tensor_type(save, tmp_path):
    tensors = {str(kind): (torch.randn(3, 5) * 9).to(kind) for kind in TYPES}
    save_file(tensors, tmp_path / "model.safetensors")
    for read in (content(save(tensors)), content(tmp_path / "model.safetensors")):
        for name, tensor in tensors.items():
            np.testing.assert_array_equal(read[name], tensor.double().numpy())


def test_views_of_one_storage(save):
    base = torch.randn(6, 8)
    views = [base, base.T, base[1::2, 3:7], base[4, 5], base[:0], base[2].expand(3, 8), base.data]
    read = content(save([*views, torch.nn.Parameter(base)]))
    for ours, theirs in zip(read, [*views, base], strict=True):
        np.testing.assert_array_equal(ours, theirs.numpy(), strict=True)
    assert read[0] is read[-1] is read[-2]


def test_cuda_storages(save, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    path = save({"w": torch.ones(2)})
    assert b"cuda:3" in path.read_bytes()
    assert content(path)["w"].tolist() == [1, 1]


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_plain_containers_come_back_and_all_else_is_a_placeholder(protocol, save):
    plain = [None, True, 2**70, -1.5, "é", (1, (2, 3)), {4}, {(1, "a"): []}]
    plain += [collections.OrderedDict(a=1), collections.Counter("aab"), torch.Size([2, 3])]
    plain += [collections.defaultdict(list, a=[1])]
    others = [argparse.Namespace(size=3), functools.partial(sorted, key=len)]
    read, (options, partial) = content(save([plain, others], pickle_protocol=protocol))
    assert read == plain
    assert (options.name, options.attributes) == ("argparse.Namespace", {"size": 3})
    assert (partial.name, partial.args[0].name) == ("functools.partial", "builtins.sorted")


def test_a_pickled_module_and_optimiser(save):
    model = torch.nn.Sequential(torch.nn.GRU(2, 3), torch.nn.BatchNorm1d(3))
    optimiser = torch.optim.Adam(model.parameters())
    optimiser.state[model[1].weight]["exp_avg"] = torch.ones(3)  # a tensor as a key
    tensors = named_tensors(content(save({"net": model, "optimiser": optimiser})))
    assert set(tensors) == {f"net.{name}" for name in model.state_dict()}


def test_nothing_in_a_pickle_runs(save, tmp_path):
    path = save({"w": torch.ones(1), "trap": Touch(tmp_path / "ran")})
    assert content(path)["trap"].name.endswith(".mkdir")
    assert not (tmp_path / "ran").exists()
    torch.load(path, weights_only=False)
    assert (tmp_path / "ran").exists()


def test_reading_does_not_import_torch(save):
    code = (
        "import sys, pathlib, rnnserve_export.readers.checkpoint as c;"
        "c.read_checkpoint_file(pathlib.Path(sys.argv[1])); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, save({"w": torch.ones(1)})], check=True)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_npz(write, tmp_path):
    matrix = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    write(tmp_path / "m.npz", w=matrix, trap=np.array([Touch(tmp_path / "ran")]))
    read = content(tmp_path / "m.npz")
    np.testing.assert_array_equal(read["w"], matrix)
    assert not isinstance(read["trap"], np.ndarray)
    assert not (tmp_path / "ran").exists()


def test_a_file_cut_anywhere_is_refused(save, tmp_path):
    tensors = {"a": torch.randn(4, 3), "b": torch.randn(5)}
    save_file(tensors, tmp_path / "m.safetensors")
    np.savez(tmp_path / "m.npz", **{name: tensor.numpy() for name, tensor in tensors.items()})
    for path in (save(tensors), tmp_path / "m.safetensors", tmp_path / "m.npz"):
        whole = path.read_bytes()
        for size in [*range(20, len(whole), 7), len(whole) - 1]:
            path.write_bytes(whole[:size])
            with pytest.raises(CheckpointError, match=f"{path.name} is truncated or damaged"):
                content(path)


def test_an_altered_weight_fails_the_archives_checksum(tmp_path):
    path = tmp_path / "model.pt"
    torch.save({"w": torch.full((4,), 65, dtype=torch.uint8)}, path)
    path.write_bytes(path.read_bytes().replace(b"AAAA", b"AABA"))
    with pytest.raises(CheckpointError, match="damaged"):
        content(path)


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><p>Sign in", "is a web page"),
        (gzip.compress(b"model", mtime=0), "gzip"),
        (b"\x89HDF\r\n\x1a\n", "HDF5"),
        (zipped({"readme.txt": "hello"}), "is a zip archive"),
        (pickle.dumps({"a": 1}), "is not a checkpoint"),
        (b"just some text\n", "is not a checkpoint"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_is_named_for_what_it_is(data, message, tmp_path):
    (tmp_path / "model.pt").write_bytes(data)
    with pytest.raises(CheckpointError, match=message):
        content(tmp_path / "model.pt")


def tensor_pickle(count, offset, shape, strides, kind="torch\nFloatStorage"):
    def plain(value):
        return pickle.dumps(value, 0).removesuffix(b".")

    storage = b"(Vstorage\nc%b\nV0\nVcpu\n%btQ" % (kind.encode(), plain(count))
    arguments = b"".join(map(plain, (offset, shape, strides)))
    return b"ctorch._utils\n_rebuild_tensor\n(%b%btR." % (storage, arguments)


def read_raw_pickle(data, folder):
    (folder / "m.pt").write_bytes(zipped({"m/data.pkl": data, "m/data/0": bytes(16)}))
    return content(folder / "m.pt")


def test_the_tensors_of_early_torch_on_a_gpu(tmp_path):
    data = tensor_pickle(4, 0, (2, 2), (2, 1), "torch.cuda\nFloatStorage")
    assert read_raw_pickle(data, tmp_path).tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(tensor_pickle(2**40, 0, (2,), (1,)), id="a storage larger than the file"),
        pytest.param(tensor_pickle(4, 3, (2,), (1,)), id="a view past its storage"),
        pytest.param(tensor_pickle(4, 0, (2,), (-1,)), id="a negative stride"),
        pytest.param(tensor_pickle(4, 0, (2,), (1,), "torch\nOdd"), id="an unknown storage"),
        pytest.param(b"\x8e" + (2**60).to_bytes(8, "little"), id="an exabyte of bytes"),
        pytest.param(b"h\x05.", id="a reference to nothing"),
        pytest.param(b"K\x01)R.", id="a call of a number"),
        pytest.param(
            b"cbuiltins\nlist\nq\x00((%btt" % (b"N" * 5000)
            + b"q\x01"
            + b"h\x00h\x01R" * 5000
            + b".",
            id="one list copied over and over",
        ),
    ],
)
def test_a_malformed_pickle_is_refused(data, tmp_path):
    with pytest.raises(CheckpointError, match="damaged"):
        read_raw_pickle(data, tmp_path)


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(tensor_pickle(4, 0, (2**40, 2), (0, 1)), id="a vast expanded tensor"),
        pytest.param(b"Nr\xff\xff\xff\xff.", id="a huge memo index"),
        pytest.param(b"})" + b"\x85" * 100_000 + b"Ns.", id="a deeply nested key"),
        pytest.param(b"})" + b"2\x86" * 100 + b"Ns.", id="a key that doubles at each level"),
        pytest.param(b")" + b"2\x86" * 100 + b".", id="a value that doubles at each level"),
        pytest.param(b"]2a.", id="a list that holds itself"),
    ],
)
def test_a_costly_pickle_is_not_expanded(data, tmp_path):
    assert named_tensors(read_raw_pickle(data, tmp_path)) == {}


def test_an_npz_array_larger_than_its_file(tmp_path):
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": (2**40,)}
    np.lib.format.write_array_header_1_0(header, fields)
    (tmp_path / "m.npz").write_bytes(zipped({"w.npy": header.getvalue()}))
    with pytest.raises(CheckpointError, match="cut short"):
        content(tmp_path / "m.npz")
