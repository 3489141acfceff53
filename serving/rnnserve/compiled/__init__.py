"""The extension module that is built from serving/kernels."""
