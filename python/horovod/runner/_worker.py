"""What each rank of horovod.run executes."""

from __future__ import annotations

import os
import pickle
import sys
import traceback
from pathlib import Path

import cloudpickle


def main() -> None:
    request = Path(os.environ.pop("HVDRUN_CALL_REQUEST"))
    result = Path(os.environ.pop("HVDRUN_CALL_RESULT"))
    try:
        callers_path, same_python, invocation = pickle.loads(request.read_bytes())
        # Another interpreter's own packages must win over the caller's.
        folders = callers_path + sys.path if same_python else sys.path + callers_path
        sys.path[:] = dict.fromkeys(folders)
        func, args, kwargs = pickle.loads(invocation)
        returned = cloudpickle.dumps(func(*args, **kwargs))
    except BaseException:
        result.write_bytes(pickle.dumps((False, traceback.format_exc())))
        raise
    result.write_bytes(pickle.dumps((True, returned)))


if __name__ == "__main__":
    main()
