import random

import numpy as np
import pytest
from click.testing import CliRunner

from rnnserve import Translator
from rnnserve.api.errors import InputError
from rnnserve_export.cli.export import export
from rnnserve_export.cli.train import train
from rnnserve_models.checkpoint import read_checkpoint
from rnnserve_models.spec import named_arrays
from rnnserve_models.trainer import Trainer

WORDS = {"one": "un", "two": "deux", "three": "trois", "four": "quatre", "five": "cinq"}
SMALL = "--embedding-size 24 --encoder-size 20 --decoder-size 32 --attention-size 16"
QUICK = "--batch-tokens 150 --learning-rate 0.02 --dropout 0.02 --threads 1"


@pytest.fixture
def corpus(tmp_path):
    chooser = random.Random(0)
    sentences = [chooser.choices(list(WORDS), k=chooser.randint(3, 6)) for _ in range(660)]
    for name, part in (("train", sentences[:600]), ("val", sentences[600:])):
        (tmp_path / f"{name}.en").write_text("".join(" ".join(s) + "\n" for s in part))
        french = "".join(" ".join(map(WORDS.get, s)) + "\r\n" for s in part)
        (tmp_path / f"{name}.fr").write_bytes(french.encode("utf-16"))
    return tmp_path


def run(corpus, output, flags):
    files = [corpus / "train.en", corpus / "train.fr", "--validation"]
    files += [corpus / "val.en", corpus / "val.fr", "-o", corpus / output]
    arguments = [*map(str, files), *f"{SMALL} {QUICK} {flags}".split()]
    return CliRunner().invoke(train, arguments, catch_exceptions=False).output


def test_a_trained_model_exports_and_translates(corpus):
    assert "validation BLEU" in run(corpus, "run", "--epochs 8")
    CliRunner().invoke(export, [str(corpus / "run"), "-o", str(corpus / "bundle")])
    with Translator(corpus / "bundle") as translator:
        assert translator.translate(["four one five two"])[0].text == "quatre un cinq deux"


def test_an_interrupted_run_resumes_to_the_same_weights(corpus, monkeypatch):
    run(corpus, "whole", "--epochs 1 --validate-every 10")
    update = Trainer._update

    def interrupted(self, *arguments):
        if self._updates == 14:
            raise KeyboardInterrupt
        return update(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_update", interrupted)
        assert "best validation" not in run(corpus, "cut", "--epochs 1 --validate-every 10")
    assert "update 10/" not in run(corpus, "cut", "--resume")
    whole, cut = (read_checkpoint(corpus / name / "model.safetensors") for name in ("whole", "cut"))
    for name, array in named_arrays(whole.spec).items():
        np.testing.assert_array_equal(named_arrays(cut.spec)[name], array)

    with pytest.raises(InputError, match="already holds a model"):
        run(corpus, "cut", "")
    with pytest.raises(InputError, match="cell gru"):
        run(corpus, "cut", "--resume --cell lstm")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--resume", "no run to resume"),
        ("--score dot", "dot attention's query"),
        ("--source-vocabulary 4", "cannot learn 4 pieces"),
    ],
)
def test_wrong_flags_are_named(corpus, flags, named):
    with pytest.raises(InputError, match=named):
        run(corpus, "run", flags)


def test_files_of_different_lengths_are_refused(corpus):
    (corpus / "val.fr").write_text("un\n")
    with pytest.raises(InputError, match=r"60 lines and .* has 1\."):
        run(corpus, "run", "")
