"""A seat is what a task lends its worker: variables, directory, module path and GPUs.

One task of each host starts the agent, so all of that host's workers begin with what this task
has. Each then changes to its own task's, which may be another executor's.
"""

from __future__ import annotations

import json
import os
import pickle
import sys
from itertools import takewhile
from pathlib import Path
from typing import Any, TypedDict

GPUS = "HVDRUN_SPARK_GPUS"
# The file of the host's seats, by local rank.
SEATS = "HVDRUN_SPARK_SEATS"


class Seat(TypedDict):
    variables: dict[str, str]
    directory: str
    path: list[str]


def _is_standard_library(folder: str) -> bool:
    standard = Path(os.__file__).parent
    return Path(folder) == standard or Path(folder).parent == standard.parent


def own_seat(gpus: list[str]) -> Seat:
    # Spark puts what it ships first. The rest is this interpreter's, which may not be the worker's.
    shipped = takewhile(lambda folder: not _is_standard_library(folder), sys.path)
    return Seat(
        variables={**os.environ, GPUS: json.dumps(gpus)},
        directory=os.getcwd(),
        path=[os.path.abspath(folder) for folder in shipped],
    )


def sit_and_call(invocation: bytes) -> Any:
    """The function is still pickled, because it may need modules that only the task's path has."""
    seats: list[Seat] = json.loads(Path(os.environ.pop(SEATS)).read_text())
    seat = seats[int(os.environ["HOROVOD_LOCAL_RANK"])]
    began, own = seats[0]["variables"], seat["variables"]
    for name in began.keys() - own.keys():
        os.environ.pop(name, None)
    os.environ.update(own.items() - began.items())
    os.chdir(seat["directory"])
    sys.path[:] = dict.fromkeys(seat["path"] + sys.path)
    function, args, kwargs = pickle.loads(invocation)
    return function(*args, **kwargs)
