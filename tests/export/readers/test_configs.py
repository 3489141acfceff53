import pytest

from rnnserve.api.errors import CheckpointError
from rnnserve_export.readers.configs import read_config, read_vocabulary_lines

ALIASES = "a0: &a0 {k: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_any_encoding_and_line_end(encoding, end, tmp_path):
    tokens = ["e\u0301", "é", "\u00a0", "a\u2028b", " "]
    files = {"c.yaml": ["a:", "  b: é"], "c.json": ["{", '"a": {"b": "é"}}'], "v.txt": tokens}
    for name, lines in files.items():
        (tmp_path / name).write_bytes(end.join(lines).encode(encoding))
    assert read_config(tmp_path / "c.yaml") == read_config(tmp_path / "c.json") == {"a": {"b": "é"}}
    assert read_vocabulary_lines(tmp_path / "v.txt") == tokens


def test_tokens_stay_text(tmp_path):
    (tmp_path / "v.yml").write_text("no: 0\n1.0: 1\nnull: 2\n")
    assert list(read_config(tmp_path / "v.yml", as_text=True)) == ["no", "1.0", "null"]


def test_a_python_tag_is_not_run(tmp_path):
    trap = f"!!python/object/apply:os.mkdir [{tmp_path / 'ran'}]"
    (tmp_path / "c.yaml").write_text(f"trap: {trap}\npair: !!python/tuple [1, 2]\n")
    assert read_config(tmp_path / "c.yaml")["pair"] == [1, 2]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("c.yaml", b"", "is empty"),
        ("c.yaml", b"- a list\n", "does not hold keys and values"),
        ("c.yaml", b"a: 1\nb: c: d\n", "line 2, is not valid YAML"),
        ("c.yaml", b"a: 1\nb: caf\xe9\n", "line 2: byte 0xE9"),
        ("c.yaml", b"a: 2024-13-45\n", "not valid YAML"),
        ("c.yaml", b"a: !!bool maybe\n", "not valid YAML"),
        ("c.yaml", b"[" * 100_000, "nest"),
        ("c.yaml", ALIASES.encode(), "nests or repeats"),
        ("c.json", b'{"a": ', "not valid JSON"),
        ("c.json", b"[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line(name, data, message, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(CheckpointError, match=f"{name}.*{message}") as error:
        read_config(tmp_path / name)
    assert "\n" not in str(error.value)
