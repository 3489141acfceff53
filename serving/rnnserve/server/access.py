"""Who may call: API keys, and the TLS set-up of both kinds of listener."""

import hashlib
import logging
import ssl
from collections.abc import Mapping

import grpc

from rnnserve.api.errors import InputError
from rnnserve.rpc.credentials import load_identity, read_api_keys, read_authorities, read_identity
from rnnserve.server.logs import log
from rnnserve.server.settings import ServerSettings
from rnnserve.server.statuses import AccessError


class ApiKeys:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._digests = self._read()
        self._fault = ""
        self.required = bool(self._digests)

    def check(self, headers: Mapping[str, str], parameter: str = "") -> None:
        """`parameter` is a key from the request itself, where LibreTranslate's clients put it."""
        if not self.required:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        offered = [key for key in (bearer, headers.get("x-api-key"), parameter) if key]
        if not offered:
            raise AccessError(
                "this server needs an API key. Send 'authorization: Bearer KEY', "
                "or set RNNSERVE_API_KEY for rnnserve's own commands."
            )
        if self._digests.isdisjoint(map(_digest, offered)):
            raise AccessError("this server does not accept that API key. Check the key.")

    def refresh(self) -> None:
        """A file that has turned bad leaves the old keys in force, and never opens the server."""
        path = self._settings.api_keys_file
        if path is None or path.is_fifo():  # a pipe can be read only once
            return
        try:
            digests = self._read()
        except InputError as error:
            if str(error) != self._fault:
                log("keys_rejected", logging.ERROR, error=str(error))
            self._fault = str(error)
            return
        self._fault = ""
        if digests != self._digests:
            self._digests = digests
            log("keys_swapped", keys=len(digests))

    def _read(self) -> frozenset[bytes]:
        path = self._settings.api_keys_file
        return frozenset(
            map(_digest, [*self._settings.api_keys, *(read_api_keys(path) if path else ())])
        )


def _digest(key: str) -> bytes:
    # The time that it takes to compare digests says nothing about the keys.
    return hashlib.sha256(key.encode(errors="replace")).digest()


def grpc_credentials(settings: ServerSettings) -> grpc.ServerCredentials | None:
    if settings.tls_cert is None or settings.tls_key is None:
        return None
    clients = read_authorities(settings.tls_client_ca) if settings.tls_client_ca else None
    identity = read_identity(settings.tls_cert, settings.tls_key)
    return grpc.ssl_server_credentials([identity], clients, require_client_auth=bool(clients))


def http_context(settings: ServerSettings) -> ssl.SSLContext | None:
    if settings.tls_cert is None or settings.tls_key is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    load_identity(context, settings.tls_cert, settings.tls_key)
    if settings.tls_client_ca is not None:
        context.load_verify_locations(cadata=read_authorities(settings.tls_client_ca).decode())
        # Probes have no certificate. Every other route insists on one.
        context.verify_mode = ssl.CERT_OPTIONAL
    return context
