"""The programs that are built from workers/."""

import json
import os
from pathlib import Path

BUILD = Path(os.environ.get("HVDRUN_BUILD_DIR", "set HVDRUN_BUILD_DIR with scripts/setup"))
EVERY_COLLECTIVE = BUILD / "tests/system/runtime/workers/every_collective"
NEW_NAMES = BUILD / "tests/system/runtime/workers/new_names"
UNTIL_KILLED = BUILD / "tests/system/runtime/workers/until_killed"


def footprints(result):
    """The largest figures of any rank, by what they were measured after."""
    lines = [json.loads(line) for line in result.check().out(0)]
    return {line.pop("after"): line for line in lines}
