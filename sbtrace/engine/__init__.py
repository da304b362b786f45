"""Run tokens through a model, on this machine or on an NDIF server."""
