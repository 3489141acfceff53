"""The gRPC channel to an address, and what a failed call on it means."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import grpc
from grpc import StatusCode

from rnnserve.api import errors
from rnnserve.api.errors import InputError
from rnnserve.rpc.credentials import Connection, read_authorities, read_identity
from rnnserve.rpc.wire import ERROR_KEY

_CHANNEL_OPTIONS: tuple[tuple[str, int | str], ...] = (
    ("grpc.max_receive_message_length", -1),  # attention weights soon pass the usual 4 MB
    ("grpc.lb_policy_name", "round_robin"),  # balances each call over all of a name's addresses
    ("grpc.use_local_subchannel_pool", 1),  # a new client must not inherit another's backoff
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.keepalive_time_ms", 30_000),  # notices a machine that vanished during a call
)

_RESOLVER = re.compile(r"(dns|ipv4|ipv6|unix|unix-abstract|xds):(?!\d+$)")
_HOST_AND_PORT = re.compile(r"(?P<host>\[[\w:.%]+\]|[\w.-]+):(?P<port>\d{1,5})", re.ASCII)
_LOOPBACK = re.compile(r"(ipv[46]:|dns:(//[^/]*/)?)?(localhost|127\.[\d.]+|\[::1\]):", re.I)

_CLASSES: dict[StatusCode, type[errors.RnnserveError]] = {
    StatusCode.INVALID_ARGUMENT: errors.InputError,
    StatusCode.RESOURCE_EXHAUSTED: errors.OverloadedError,
    StatusCode.DEADLINE_EXCEEDED: errors.DeadlineError,
    StatusCode.INTERNAL: errors.EngineError,
}

# How a broken connection shows, directly or through a proxy.
_BROKEN = (StatusCode.UNAVAILABLE, StatusCode.INTERNAL, StatusCode.UNKNOWN, StatusCode.CANCELLED)
_PASSING = (StatusCode.UNAVAILABLE, StatusCode.RESOURCE_EXHAUSTED)

# gRPC tells these causes apart only in its text.
_UNRESOLVED = ("resolv", "resolution", "lookup failed")
_NO_CONNECTION = ("failed to connect", "connections to all backends failing", *_UNRESOLVED)
_NO_LISTENER = ("refused", "unreachable", "no route", "timed out", "no such file")


def check_address(address: str) -> None:
    """gRPC takes any text for an address, and then only says that it cannot connect."""
    match = _HOST_AND_PORT.fullmatch(address)
    if not (_RESOLVER.match(address) or (match and 0 < int(match["port"]) < 65536)):
        raise InputError(
            f"{address!r} is no server address. Write HOST:PORT, such as 127.0.0.1:50051."
        )


def channel_options(address: str) -> tuple[tuple[str, int | str], ...]:
    # An http_proxy in the environment cannot reach this machine's loopback.
    return (*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(not _LOOPBACK.match(address))))


def channel_credentials(connection: Connection) -> grpc.ChannelCredentials | None:
    if not connection.encrypted:
        return None
    roots = key = chain = None
    if connection.ca_file is not None:
        roots = read_authorities(Path(connection.ca_file))
    if connection.cert_file is not None and connection.key_file is not None:
        key, chain = read_identity(Path(connection.cert_file), Path(connection.key_file))
    return grpc.ssl_channel_credentials(roots, key, chain)


class Failure(NamedTuple):
    error: errors.RnnserveError
    passing: bool  # the same call may succeed a moment later
    connected: bool


def explain(cause: grpc.RpcError, address: str, encrypted: bool) -> Failure:
    code, details = cause.code(), cause.details() or ""
    lowered = details.lower()
    passing, connected = False, True
    error: errors.RnnserveError
    trailers: Any = cause.trailing_metadata() or ()
    if any(key == ERROR_KEY for key, _ in trailers):
        error = _CLASSES.get(code, errors.UnavailableError)(details)
        passing = code in _PASSING
    elif code is StatusCode.DEADLINE_EXCEEDED:
        error = errors.DeadlineError(f"{address} did not answer in time. Raise the timeout.")
    elif code is StatusCode.RESOURCE_EXHAUSTED and "larger than max" in lowered:
        error = errors.InputError(
            f"the request is past the max_bytes limit of {address}. Send less text in one call."
        )
    elif code is StatusCode.UNIMPLEMENTED:
        error = errors.UnavailableError(f"{address} is no rnnserve server. Check the port.")
    elif code is StatusCode.UNAVAILABLE and any(sign in lowered for sign in _NO_CONNECTION):
        error = errors.UnavailableError(_why_no_connection(lowered, address, encrypted))
        passing, connected = True, False
    else:
        kind = (
            errors.OverloadedError
            if code is StatusCode.RESOURCE_EXHAUSTED
            else errors.UnavailableError
        )
        error = kind(f"the call to {address} failed with {code.name}: {' '.join(details.split())}")
        passing = code in _BROKEN or code in _PASSING
    error.status = code.name
    return Failure(error, passing, connected)


def _why_no_connection(details: str, address: str, encrypted: bool) -> str:
    if any(sign in details for sign in _UNRESOLVED):
        return f"no host has the name in {address}. Check its spelling."
    if any(sign in details for sign in _NO_LISTENER):
        return f"no server answers at {address}. Check the address, or run 'rnnserve serve'."
    if not encrypted:
        return (
            f"{address} closed the connection. Check that it is the server's gRPC port, "
            "and use TLS if the server does."
        )
    if "verif" in details or "peer name" in details:
        return (
            f"the certificate of {address} is not trusted. Give its authority's certificate, "
            "and call the server by a name that its own certificate lists."
        )
    return (
        f"TLS with {address} failed. Check that the server uses TLS, "
        "and give a client certificate that it trusts if it asks for one."
    )
