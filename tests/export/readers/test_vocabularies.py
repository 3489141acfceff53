import json
import pickle
from collections import Counter, OrderedDict

import numpy as np
import pytest
import torch

from rnnserve_export.readers.vocabularies import read_saved, tables_in

TOKENS = ["<pad>", "<unk>", "7", "café", "the"]
BY_ID = dict(enumerate(TOKENS))
IDS = {token: index for index, token in BY_ID.items()}


class Saved:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class NativeVocab:
    """As torchtext pickles its own from 0.9 on."""

    def __getstate__(self):
        return "0.0.2", [1], TOKENS, []


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the pickle's code ran",)


def tokens_in(path):
    return [table.tokens for table in tables_in(read_saved(path))]


@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.parametrize(
    "content",
    [
        TOKENS,
        OrderedDict(IDS),
        (IDS, BY_ID),
        {"the": Trap(), "words": BY_ID},
        {np.str_(token): np.int64(index) for token, index in IDS.items()},
        Saved(freqs=Counter(dict.fromkeys(TOKENS, 2)), itos=TOKENS, stoi=IDS),
        Saved(_modules={}, vocab=NativeVocab()),
        Saved(word2index={"7": 2, "café": 3, "the": 4}, index2word=BY_ID, n_words=5),
    ],
    ids=range(8),
)
def test_pickles(content, protocol, tmp_path):
    (tmp_path / "saved.pkl").write_bytes(pickle.dumps(content, protocol))
    assert tokens_in(tmp_path / "saved.pkl") == [BY_ID]


def test_torch_files_and_several_dumps_in_one_file(tmp_path):
    torch.save({"vocabulary": IDS}, tmp_path / "saved.pt")
    assert tokens_in(tmp_path / "saved.pt") == [BY_ID]
    (tmp_path / "saved").write_bytes(pickle.dumps(TOKENS) + pickle.dumps(["a", "b", "c"]))
    assert tokens_in(tmp_path / "saved") == [BY_ID, {0: "a", 1: "b", 2: "c"}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps(IDS)),
        ("a.json", json.dumps({"stoi": IDS, "itos": BY_ID})),
        ("A.JSON", json.dumps({token: float(index) for token, index in IDS.items()})),
        ("a.csv", "".join(f"{token},{index}\n\n" for token, index in IDS.items())),
        ("a.txt", "\r\n".join(TOKENS)),
        ("a.txt", "".join(f"{token}\t{index}\n" for token, index in reversed(IDS.items()))),
        ("a.txt", "".join(f"{index} {token}\n" for token, index in IDS.items())),
        ("a.txt", "".join(f"{token} {900 - 99 * index}\n" for token, index in IDS.items())),
    ],
    ids=range(8),
)
def test_text(name, text, encoding, tmp_path):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert tokens_in(tmp_path / name) == [BY_ID]
