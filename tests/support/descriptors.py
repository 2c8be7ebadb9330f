"""What a process has open."""

import contextlib
import os
import re
from collections import Counter
from pathlib import Path


def descriptors_by_kind(pid="self"):
    """Count files by their path, and the others as `socket`, `pipe` and so on."""
    kinds = Counter()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            kinds[re.sub(r":\[\d+\]", "", os.readlink(link))] += 1
    return kinds
