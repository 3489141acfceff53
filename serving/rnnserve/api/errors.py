"""Every failure that rnnserve reports. A message names the cause and the remedy, in one line."""

import shlex
import sys


class RnnserveError(Exception):
    """The base of all errors below."""

    status: str | None = None  # the gRPC status name, if a call to a server failed


class InputError(RnnserveError, ValueError):
    """A text, file or option is wrong, or past a stated limit."""


class CheckpointError(RnnserveError):
    """A checkpoint is damaged or uses something that is not supported."""


class BundleError(RnnserveError):
    """A bundle is missing, damaged or cannot be written."""


class UnavailableError(RnnserveError):
    """A package, device, port or server that the job needs is not there."""


class OverloadedError(RnnserveError):
    """The queue is full. The same call may succeed later."""


class DeadlineError(RnnserveError, TimeoutError):
    """The call's deadline passed."""


class EngineError(RnnserveError):
    """The model failed while it ran, or gave numbers that do not match its probes."""


def missing_extra(package: str, extra: str, purpose: str) -> UnavailableError:
    return UnavailableError(
        f"{purpose} needs {package}. Install rnnserve's '{extra}' extra: {install_command(extra)}"
    )


def install_command(extra: str) -> str:
    """For this very Python, and for someone who has no source folder."""
    from importlib import metadata

    pip = f"{shlex.quote(sys.executable)} -m pip"
    try:
        listed = [each.partition(";") for each in metadata.requires("rnnserve") or ()]
    except metadata.PackageNotFoundError:  # it runs from its source folder after all
        return f"{pip} install '.[{extra}]'"
    wanted = [name.strip() for name, _, marker in listed if f'extra == "{extra}"' in marker]
    # The two builds of ONNX Runtime own the same files, so both go before one comes back.
    first = f"{pip} uninstall -y onnxruntime onnxruntime-gpu && " if extra == "gpu" else ""
    return f"{first}{pip} install {shlex.join(wanted)}"


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
