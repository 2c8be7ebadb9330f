"""The four files of --logs. Each is up to date at all times, because the run may be killed."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

OUTPUT, NCCL, STACKS = _TEXTS = "output.log", "nccl.log", "stacks.log"
_MAX_BYTES = 15 << 20


class Logs:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._files = {name: (folder / name).open("wb", buffering=0) for name in _TEXTS}

    def write(self, name: str, text: str) -> None:
        file = self._files[name]
        if file.tell() < _MAX_BYTES:
            file.write(f"{text}\n".encode(errors="replace"))
            if file.tell() >= _MAX_BYTES:
                file.write(b"This file is full, and the rest is left out.\n")

    def write_summary(self, summary: dict[str, Any]) -> None:
        draft = self._folder / "summary.part"
        draft.write_text(json.dumps(summary, indent=1) + "\n")
        draft.replace(self._folder / "summary.json")
