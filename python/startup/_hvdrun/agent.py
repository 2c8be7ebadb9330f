"""Connects to the agent's sockets for debuggers and traces: proto/debugging.h."""

from __future__ import annotations

import socket

import _hvdrun


def connect(suffix: str) -> tuple[socket.socket, str]:
    """Returns the connection and this worker's id, or raises OSError."""
    name, _, worker = _hvdrun.variables.get("HVDRUN_DEBUG", "").partition(" ")
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(None)  # The script may have set a default.
        connection.connect(f"\0{name}{suffix}")
    except OSError:
        connection.close()
        raise
    return connection, worker
