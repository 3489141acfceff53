"""The one reader of users' text files and streams. It decodes and splits, and never normalises.

A line ends at LF or CRLF. A lone CR ends a line only in text that has no LF, and no other
character ever does, so that line numbers agree with those of `wc` and of editors.
"""

import codecs
import os
import re
import select
import sys
from collections.abc import Iterator
from io import BufferedIOBase, RawIOBase

from rnnserve.api.errors import InputError

STANDARD_INPUT = "-"
MAX_CHARACTERS = 1_000_000

Source = str | os.PathLike[str]
Line = str | InputError  # an error holds the place of a line that cannot be read

_CHUNK = 1 << 16
_PAUSE_SECONDS = 0.1  # a writer that is silent this long after a CR waits for an answer

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_MARKS = {"\ufeff".encode(name): name for name in ("utf-8", *_WIDE)}
_PACKED = {
    b"\x1f\x8b": "gzip",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"PK\x03\x04": "zip",
}
_ASCII = re.compile(r"[\t\n\r -~]")
_NOT_TEXT = re.compile(r"[\0-\x08\ufffd]")

# Decoders put a lone surrogate, which no valid text holds, in place of an invalid byte.
INVALID = re.compile(r"[\ud800-\udfff]")


def read_lines(
    path: Source,
    encoding: str | None = None,
    *,
    max_characters: int = MAX_CHARACTERS,
    flag: str | None = None,
) -> Iterator[str]:
    """Lines without their ends, read lazily. `flag` is the option that sets the encoding."""
    for block in read_blocks(path, encoding, max_characters=max_characters, flag=flag):
        for line in block:
            if isinstance(line, InputError):
                raise line
            yield line


def read_text(path: Source, encoding: str | None = None, *, flag: str | None = None) -> str:
    """A whole file, with LF after every line."""
    lines = read_lines(path, encoding, max_characters=1 << 26, flag=flag)
    return "".join(f"{line}\n" for line in lines)


def read_blocks(
    path: Source,
    encoding: str | None = None,
    *,
    max_characters: int = MAX_CHARACTERS,
    flag: str | None = None,
) -> Iterator[list[Line]]:
    """Each block holds the lines that have arrived. Reading goes on past a bad line."""
    stated = None if encoding is None else check_encoding(encoding)
    name = display_name(path)
    try:
        with _open(path) as stream:
            yield from scan(stream, name, stated, max_characters, flag)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror or error}.") from None


def display_name(path: Source) -> str:
    return "standard input" if path == STANDARD_INPUT else os.fspath(path)


def scan(
    stream: RawIOBase | BufferedIOBase,
    name: str,
    stated: str | None = None,
    max_characters: int = MAX_CHARACTERS,
    flag: str | None = None,
) -> Iterator[list[Line]]:
    """`read_blocks` for an open stream whose `read` returns what has arrived."""
    chunk = _read(stream)
    while len(chunk) < 4 and not chunk.endswith((b"\n", b"\r", b"\n\0")):
        if not (more := _read(stream)):
            break
        chunk += more
    encoding, mark_size = detect_encoding(chunk, stated, name)
    decoder, splitter = make_decoder(encoding), _Splitter(max_characters)
    number, ended, chunk = 0, not chunk, chunk[mark_size:]
    while True:
        lines = splitter.feed(decoder.decode(chunk, ended))
        if ended:
            lines += splitter.finish()
        elif splitter.hangs_on_cr and not _readable(stream, _PAUSE_SECONDS):
            lines += splitter.end_at_cr()
        block: list[Line] = []
        for line in lines:
            number += 1
            if line is None:
                problem = f"longer than the limit of {max_characters:,} characters. Split it"
            elif not line.isascii() and (invalid := INVALID.search(line)):
                remedy = f"Name its encoding, as in {flag} cp1252" if flag else "Save it as UTF-8"
                byte = ord(invalid[0]) & 0xFF
                problem = f"byte 0x{byte:02X} is not valid {encoding.upper()}. {remedy}"
            else:
                block.append(line)
                continue
            block.append(InputError(f"{name}, line {number}: {problem}."))
        if block:
            yield block
        if ended:
            return
        chunk = _read(stream)
        ended = not chunk


class _Splitter:
    """Cuts arriving text into lines, with None for one that is too long to hold."""

    def __init__(self, max_characters: int) -> None:
        self._limit = max_characters
        self._pending = ""
        self._cr_ends_lines: bool | None = None  # unknown until the first line is complete
        self._after_cr = False  # an LF that comes next belongs to the line before
        self._skipping = False  # within a line that was already reported

    @property
    def hangs_on_cr(self) -> bool:
        return self._cr_ends_lines is None and self._pending.endswith("\r")

    def feed(self, text: str) -> list[str | None]:
        if self._after_cr and text:
            self._after_cr = False
            if self._cr_ends_lines is None:
                self._cr_ends_lines = text[0] != "\n"
            text = text.removeprefix("\n")
        text = self._pending + text
        if self._cr_ends_lines is None:
            if "\n" in text:
                self._cr_ends_lines = False
            elif len(text) > max(self._limit, _CHUNK) and "\r" in text[:-1]:
                self._cr_ends_lines = True
            elif "\r" in text:
                self._pending = text
                return []
        return self._split(text, at_cr=bool(self._cr_ends_lines))

    def end_at_cr(self) -> list[str | None]:
        return self._split(self._pending, at_cr=True)

    def finish(self) -> list[str | None]:
        lines = self.end_at_cr() if self._cr_ends_lines is None else []
        return lines + self._split(self._pending + "\n", at_cr=False) if self._pending else lines

    def _split(self, text: str, at_cr: bool) -> list[str | None]:
        if at_cr and text:
            self._after_cr = text.endswith("\r")
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        *whole, self._pending = text.split("\n")
        if self._skipping and whole:
            self._skipping = False
            del whole[0]
        bare = (line.rstrip("\r") for line in whole)
        lines = [line if len(line) <= self._limit else None for line in bare]
        if not self._skipping and len(self._pending) > self._limit + 1:  # one more for a CR
            self._skipping = True
            lines.append(None)
        if self._skipping:
            self._pending = ""
        return lines


def _open(path: Source) -> RawIOBase:
    # Unbuffered, so that `select` sees all that has arrived, and no lock is held at exit.
    if path != STANDARD_INPUT:
        return open(path, "rb", buffering=0)
    if sys.stdin is None:
        raise OSError("it is closed")
    return open(sys.stdin.fileno(), "rb", buffering=0, closefd=False)


def _read(stream: RawIOBase | BufferedIOBase) -> bytes:
    while (chunk := stream.read(_CHUNK)) is None:  # the parent left the pipe non-blocking
        _readable(stream, None)
    return chunk


def _readable(stream: RawIOBase | BufferedIOBase, timeout: float | None) -> bool:
    try:
        return bool(select.select([stream], [], [], timeout)[0])
    except (OSError, ValueError):  # not something to wait for, such as bytes in memory
        return True


def _mark_invalid(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return chr(0xDC00 + error.object[error.start]), error.end


codecs.register_error("rnnserve.mark", _mark_invalid)


def check_encoding(name: str) -> str:
    """Python's own name for a text encoding."""
    try:
        "a".encode(name).decode(name, "replace")
        canonical = codecs.lookup(name).name
    except (LookupError, ValueError):
        raise InputError(
            f"{name!r} is not a text encoding. Use a name such as utf-8, utf-16 or cp1252."
        ) from None
    return "utf-8" if canonical == "utf-8-sig" else canonical


def detect_encoding(start: bytes, stated: str | None, name: str) -> tuple[str, int]:
    """The encoding, and the size of its byte order mark. A mark overrules a stated encoding."""
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding, len(mark)
    for magic, packer in _PACKED.items():
        if start.startswith(magic):
            raise InputError(f"{name} is a {packer} archive, not text. Unpack it first.")
    sample = start[:4096]
    if stated in ("utf-16", "utf-32"):
        return _likeliest(sample, (f"{stated}-le", f"{stated}-be")) or f"{stated}-le", 0
    if stated is None and _looks_wide(sample):
        stated = _likeliest(sample, _WIDE)
    return stated or "utf-8", 0


def make_decoder(encoding: str) -> codecs.IncrementalDecoder:
    # The built-in handler is far faster, but cannot mark the bytes below 128 of other encodings.
    errors = "surrogateescape" if encoding in ("utf-8", "ascii") else "rnnserve.mark"
    return codecs.getincrementaldecoder(encoding)(errors)


def _looks_wide(sample: bytes) -> bool:
    """Whether this is more than UTF-8 with a stray NUL."""
    if b"\0" not in sample:
        return False
    as_utf8 = sample.decode("utf-8", "replace")
    narrow_line_ends = b"\n" in sample and b"\n\0" not in sample and b"\0\n" not in sample
    if narrow_line_ends and "\ufffd" not in as_utf8:
        return False
    return len(_NOT_TEXT.findall(as_utf8)) * 6 >= len(sample)


def _likeliest(sample: bytes, encodings: tuple[str, ...]) -> str | None:
    """Text in any script has spaces or line ends, which only the right byte order shows."""
    best, most = None, (0, 0)
    for encoding in encodings:
        text = codecs.getincrementaldecoder(encoding)("replace").decode(sample)
        plain = len(_ASCII.findall(text))
        evidence = (sum(map(text.count, " \n\r")), plain)
        if evidence > most and len(_NOT_TEXT.findall(text)) * 4 <= plain:
            best, most = encoding, evidence
    return best
