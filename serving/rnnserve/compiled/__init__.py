"""The extension module that is built from serving/kernels."""

from rnnserve.compiled._kernels import *  # noqa: F403
