"""Logs which libraries a worker imports, and in what circumstances, for the fork server."""

from __future__ import annotations

import marshal
import os
import sys

import _hvdrun

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

#: Only these are preloaded, with whatever they import. Any other package may be the user's own, or
#: count on coming first. docs/guides/warm-starts.md repeats the list.
LIBRARIES = {
    *("numpy", "scipy", "pandas", "sklearn", "sympy", "matplotlib", "PIL", "cv2"),
    *("torch", "torchaudio", "torchvision", "torchmetrics", "timm", "triton"),
    *("lightning", "pytorch_lightning", "accelerate", "datasets", "diffusers", "peft"),
    *("transformers", "tensorflow", "keras", "tf_keras", "jax", "flax", "optax", "mxnet"),
}
# Finders from these modules serve only names of their own.
_HARMLESS_HOOKS = ("_hvdrun", "_distutils_hack", "importlib_metadata", "pkg_resources", "six")
_MAX_LOG_BYTES = 16 << 20
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"


class ImportLog:
    def __init__(self, path: str) -> None:
        self._path = path
        self._pid = os.getpid()
        self._under_way: list[str] = []  # The logged imports that may not have ended yet.

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        package = name.partition(".")[0]
        # importlib.util.find_spec() asks in the same way, and only to see what is installed.
        if package not in LIBRARIES or os.getpid() != self._pid or not _is_importing():
            return
        while self._under_way and not _is_initializing(self._under_way[-1]):
            self._under_way.pop()
        # A package's own imports come with it. Those of another may be all that can be preloaded.
        if any(each.partition(".")[0] == package for each in self._under_way):
            return
        self._under_way.append(name)
        try:
            self.append(_describe_import(name))
        except OSError:
            self._pid = 0

    def append(self, record: dict[str, Any]) -> None:
        with open(self._path, "ab", buffering=0) as file:
            if file.tell() < _MAX_LOG_BYTES:
                file.write(marshal.dumps(record))


def _is_importing() -> bool:
    return sys._getframe(3).f_code.co_name == "_find_and_load_unlocked"


def _is_initializing(name: str) -> bool:
    return getattr(attributes(sys.modules.get(name)).get("__spec__"), "_initializing", False)


def _importers() -> list[str]:
    return [name for name in list(sys.modules) if _is_initializing(name)]


def _describe_import(name: str) -> dict[str, Any]:
    is_package = "." not in name
    own_files = [file for file in module_files() if not is_library(file)] if is_package else []
    return {
        "name": name,
        "path": [str(entry) for entry in sys.path],
        "variables": differences(_hvdrun.variables, dict(os.environ)),
        "settings": settings(),
        "hooks": hooks(),
        "is_early": is_package and is_early(),
        "importers": _importers() if is_package else [],
        "files": {file: signature(file) for file in own_files},
    }


def differences(before: dict[str, str], after: dict[str, str]) -> dict[str, str | None]:
    return {
        name: after.get(name) for name in {*before, *after} if before.get(name) != after.get(name)
    }


def settings() -> dict[str, Any]:
    """The state of a process, other than its variables, that a library may take in as it loads."""
    return {
        "the working directory": os.getcwd(),
        "its processors": sorted(os.sched_getaffinity(0)),
        "sys.stdout or sys.stderr": (sys.stdout, sys.stderr) != (sys.__stdout__, sys.__stderr__),
        "the flags for dlopen": sys.getdlopenflags(),
        "the standard library, with gevent or eventlet": any(
            name in sys.modules for name in ("gevent.monkey", "eventlet.patcher")
        ),
        "sys.modules, to block a library": sorted(
            name for name in LIBRARIES if sys.modules.get(name, sys) is None
        ),
    }


def hooks() -> set[str]:
    """The modules that take part in each import."""
    import builtins

    owners = {
        str(getattr(hook, "__module__", "")) for hook in (*sys.meta_path, builtins.__import__)
    }
    return {owner for owner in owners if not set(owner.split(".")) & set(_HARMLESS_HOOKS)}


def is_early() -> bool:
    """Whether the script could still begin again unnoticed: it has no connection and no child."""
    if any(target.startswith("socket:") for target in descriptors().values()):
        return False
    return not has_children()


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def descriptors() -> dict[int, str]:
    paths = {int(number): f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")}
    return {number: os.readlink(path) for number, path in paths.items() if os.path.lexists(path)}


def attributes(module: Any) -> dict[str, Any]:
    """A lazy module would load itself if it were asked in the usual way."""
    return object.__getattribute__(module, "__dict__") if type(sys) in type(module).__mro__ else {}


def module_files() -> set[str]:
    files = (attributes(module).get("__file__") for module in list(sys.modules.values()))
    return {os.path.abspath(file) for file in files if isinstance(file, str)}


def is_library(file: str) -> bool:
    own_archive = os.path.dirname(__file__) + "/"
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return is_installed or file.startswith((_STANDARD_LIBRARY, own_archive))


def signature(file: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
