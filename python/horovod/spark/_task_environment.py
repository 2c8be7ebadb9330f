"""Gives a worker the variables, directory, module path and GPUs of its Spark task.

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
# The file of the host's task environments, by local rank.
ENVIRONMENTS = "HVDRUN_SPARK_ENVIRONMENTS"


class TaskEnvironment(TypedDict):
    variables: dict[str, str]
    directory: str
    path: list[str]


def _is_standard_library(folder: str) -> bool:
    standard = Path(os.__file__).parent
    return Path(folder) == standard or Path(folder).parent == standard.parent


def current_environment(gpus: list[str]) -> TaskEnvironment:
    # Spark puts what it ships first. The rest is this interpreter's, which may not be the worker's.
    shipped = takewhile(lambda folder: not _is_standard_library(folder), sys.path)
    return TaskEnvironment(
        variables={**os.environ, GPUS: json.dumps(gpus)},
        directory=os.getcwd(),
        path=[os.path.abspath(folder) for folder in shipped],
    )


def call_in_task_environment(invocation: bytes) -> Any:
    """`invocation` is still pickled, because it may need modules that only the task's path has."""
    environments: list[TaskEnvironment] = json.loads(Path(os.environ.pop(ENVIRONMENTS)).read_text())
    environment = environments[int(os.environ["HOROVOD_LOCAL_RANK"])]
    began, own = environments[0]["variables"], environment["variables"]
    for name in began.keys() - own.keys():
        os.environ.pop(name, None)
    os.environ.update(own.items() - began.items())
    os.chdir(environment["directory"])
    sys.path[:] = dict.fromkeys(environment["path"] + sys.path)
    function, args, kwargs = pickle.loads(invocation)
    return function(*args, **kwargs)
