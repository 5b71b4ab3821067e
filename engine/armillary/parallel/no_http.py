"""A Dask preload that closes the HTTP port of a scheduler or worker.

Dask opens one even without a dashboard, and serves it to anyone, whatever the cluster's TLS.
"""

from typing import Any


def dask_setup(server: Any) -> None:
    server.http_server.stop()
