"""The one place where errors become gRPC and HTTP statuses."""

from typing import NamedTuple

from grpc import StatusCode

from rnnserve.api import errors


class AccessError(errors.RnnserveError):
    """The call lacks a valid key or certificate."""


class UnknownModelError(errors.RnnserveError):
    """The call names a model, or a version of one, that this server does not have."""


class Status(NamedTuple):
    grpc: StatusCode
    http: int


_STATUSES: dict[type, Status] = {
    errors.OverloadedError: Status(StatusCode.RESOURCE_EXHAUSTED, 429),
    errors.InputError: Status(StatusCode.INVALID_ARGUMENT, 400),
    errors.DeadlineError: Status(StatusCode.DEADLINE_EXCEEDED, 504),
    errors.UnavailableError: Status(StatusCode.UNAVAILABLE, 503),
    AccessError: Status(StatusCode.UNAUTHENTICATED, 401),
    UnknownModelError: Status(StatusCode.NOT_FOUND, 404),
    BaseException: Status(StatusCode.INTERNAL, 500),
}


def status_of(error: BaseException) -> Status:
    return next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)
