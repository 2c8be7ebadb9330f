"""What a rank tells the process that watches its job.

Records go to standard error, as the runtime's warnings do, so the order of a rank's lines shows
which check a warning belongs to.
"""

from __future__ import annotations

import json
import os
from typing import Any

_MARK = "gpu-check record: "


def write(kind: str, text: str = "", **figures: Any) -> None:
    """The kinds are note, missed, skipped, failed and done."""
    record = {"kind": kind, "text": text, "figures": figures}
    os.write(2, f"{_MARK}{json.dumps(record)}\n".encode())


def read(line: str) -> dict[str, Any] | None:
    """None for any other line, and for a record that the death of its rank has cut short."""
    try:
        record: dict[str, Any] = json.loads(line.partition(_MARK)[2])
    except ValueError:
        return None
    return record
