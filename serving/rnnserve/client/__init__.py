"""Calling an rnnserve server, with the methods and results of `Translator`."""

from rnnserve.client.asynchronous import AsyncClient
from rnnserve.client.blocking import Client
from rnnserve.rpc.credentials import Connection

__all__ = ["AsyncClient", "Client", "Connection"]
