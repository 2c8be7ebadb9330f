"""Imports libraries ahead of a worker, wherever the worker could not tell the difference."""

from __future__ import annotations

import contextlib
import importlib
import mmap
import os
import sys
import time
from importlib.machinery import PathFinder
from typing import Any, Callable, Iterator, NoReturn

from _hvdrun import import_log
from _hvdrun.diagnostics import Diagnostics, has_root_handler
from _hvdrun.import_log import LIBRARIES, differences, is_library, signature

_THREAD_EXIT_TIMEOUT = 0.2


class Refusal(Exception):
    """No worker of this job can start warm."""


class Package:
    """What a worker gets when its script first imports the package: more than its own modules."""

    def __init__(self, name: str, expected: dict[str, str | None] | None) -> None:
        self.name = name
        #: What the script had done to its variables by then. None needs no check.
        self.expected = expected
        self.modules: list[str] = []
        self.importers: list[str] = []  # The script has imported it through these modules.
        self.diagnostics: list[Diagnostics] = []
        self.variables: dict[str, str | None] = {}  # The imports have set these.
        self.path: list[str] = []  # They have added these to sys.path.


class Preloader:
    def __init__(self, own_names: list[str]) -> None:
        self.packages: list[Package] = []
        self.variables = dict(os.environ)
        self.settings = import_log.settings()
        # Each worker has its own values for these.
        self._own_names = set(own_names)
        # Any here are the launcher's, and a library that searches all variables would read them.
        apply(dict.fromkeys(own_names))
        self._set_by_libraries: set[tuple[str, str | None]] = set()
        self._reads: dict[str, dict[str, str | None]] = {}  # The variables that each import saw.
        self._script_variables: dict[str, str | None] = {}
        self._modules_at_start = set(sys.modules)
        self._own_folders: set[str] = set()
        self._signatures = {sys.executable: signature(sys.executable)}
        self._listings = {each: _listing(each) for each in sys.path if is_library(each + "/")}

    def check_start(self) -> None:
        if _has_threads():
            raise Refusal("something in Python's own start-up starts a thread")

    def summary(self) -> str:
        return f"{', '.join(each.name for each in self.packages)} ({len(sys.modules)} modules)"

    def by_script(self, variables: dict[str, str | None]) -> dict[str, str | None]:
        """Those of a worker's changes to its variables that could matter to an import."""
        return {
            name: value
            for name, value in variables.items() - self._set_by_libraries
            if name not in self._own_names and not name.startswith("HVDRUN_")
        }

    def lacks(self, record: dict[str, Any]) -> bool:
        """Whether a worker's import is still to be repeated here."""
        name = record["name"]
        for file, seen in record["files"].items():
            self._signatures.setdefault(file, seen)
        if names := self._disagreement(name, self._changes(record)):
            raise Refusal(f"the workers set {names} differently before they import {name}")
        parent = name.rpartition(".")[0]
        if name in sys.modules or (parent and parent not in sys.modules):
            return False
        path = getattr(sys.modules[parent], "__path__", []) if parent else record["path"]
        return PathFinder.find_spec(name, path) is not None  # Libraries try optional imports.

    def load(self, record: dict[str, Any], reject: Callable[[str], NoReturn]) -> None:
        """`reject` ends this process, so that no library can catch the verdict."""
        name = record["name"]
        if difference := describe_difference(record, self.settings, import_log.hooks()):
            reject(difference)
        changes = self._changes(record)
        # A worker can check its variables only where it could still begin again as a cold one.
        if record["is_early"]:
            # Those that a library has overwritten since then stay as they are.
            before = [n for n, v in self._script_variables.items() if os.environ.get(n) == v]
            apply({**{each: self.variables.get(each) for each in before}, **changes})
            self._script_variables = changes
        changed = {
            each
            for each in {*changes, *self.by_script(self._script_variables)}
            if changes.get(each, self.variables.get(each)) != os.environ.get(each)
        }
        modules, variables, resources = set(sys.modules), dict(os.environ), _resources()
        libraries = _mapped_files()
        diagnostics = Diagnostics()
        added_path = self._import(record, changed, reject)
        diagnostics.note_changes()
        if _has_threads():
            reject("its import starts a thread")
        for resource in sorted(_resources() - resources):
            reject(f"its import leaves {resource}")
        if difference := differing(self.settings, import_log.settings()):
            reject(f"its import changes {difference}")
        for library in _mapped_files() - libraries:
            for variable in _named_in(library, changed):
                reject(f"the script has set {variable}, which {library} may read")

        package = self._package_for(name, changes if record["is_early"] else None)
        package.modules += [each for each in sys.modules if each not in modules]
        package.variables.update(differences(variables, dict(os.environ)))
        package.path += added_path
        package.diagnostics.append(diagnostics)
        if package.name == name:
            package.importers = record["importers"]
        self._set_by_libraries.update(package.variables.items())
        self._own_folders.update(each for each in record["path"] if not is_library(each + "/"))
        for file in import_log.module_files() | _mapped_files():
            if file not in self._signatures:
                self._signatures[file] = signature(file)

    def find_change(self) -> str:
        """Says why a cold worker would no longer get what is loaded here, or nothing."""
        if not self.packages:
            raise Refusal("none of the script's libraries can be preloaded")
        if not os.path.isdir(directory := self.variables["PWD"]) or not os.path.samefile(
            directory, "."
        ):
            return f"{directory} has been replaced"
        for file, seen in self._signatures.items():
            # The script's modules include generated ones, which come and go.
            if (now := signature(file)) != seen and (now is not None or is_library(file)):
                return f"{file} has changed"
        for folder, names in self._listings.items():
            if _listing(folder) != names:
                return f"packages have been installed or removed in {folder}"
        folders = sorted(self._own_folders)
        for name in set(sys.modules) - self._modules_at_start:
            spec = None if "." in name else PathFinder.find_spec(name, folders)
            if (
                spec is not None
                and spec.origin is not None
                and name not in sys.builtin_module_names
            ):
                return f"{spec.origin} now hides a library of that name"
        return ""

    def _changes(self, record: dict[str, Any]) -> dict[str, str | None]:
        return self.by_script(record["variables"])

    def _disagreement(self, name: str, changes: dict[str, str | None]) -> str:
        """Names the variables with which a worker's import differs from the one made here."""
        for package in self.packages:
            if package.name == name and package.expected is not None:
                return differing(self.by_script(package.expected), changes)
        reads = self._reads.get(name, {})
        return differing(reads, {each: changes.get(each, seen) for each, seen in reads.items()})

    def _package_for(self, name: str, expected: dict[str, str | None] | None) -> Package:
        root = name.partition(".")[0]
        for package in self.packages:
            if root in package.modules:
                return package
        self.packages.append(Package(name, expected))
        return self.packages[-1]

    def _import(
        self, record: dict[str, Any], changed: set[str], reject: Callable[[str], NoReturn]
    ) -> list[str]:
        """Returns what the import has added to sys.path."""
        before = dict(os.environ)
        reads = self._reads[record["name"]] = {}

        def on_read(name: str) -> None:
            reads[name] = before.get(name)
            if name in self._own_names:
                reject(f"its import reads {name}, which differs between workers")
            if name in changed:
                reject(f"its import reads {name}, which the script has set")

        plain_class, plain_path = type(os.environ), list(sys.path)

        class WatchedEnviron(plain_class):  # type: ignore[misc,valid-type]
            def __getitem__(self, name: str) -> Any:
                on_read(name)
                return plain_class.__getitem__(self, name)

            # dict() and ** call this. items() and iteration are for finding a library's own prefix.
            def keys(self) -> NoReturn:
                reject("its import copies all variables, which differ between workers")

        known = [each for package in self.packages for each in package.path]
        guard = _OwnCodeGuard([each for each in record["path"] if each not in known], reject)
        sys.meta_path.insert(0, guard)
        sys.path[:] = record["path"]
        os.environ.__class__ = WatchedEnviron
        try:
            importlib.import_module(record["name"])
        except BaseException as error:
            reject(f"its import raises {error!r}")
        os.environ.__class__ = plain_class
        sys.meta_path.remove(guard)
        added = [each for each in sys.path if each not in record["path"]]
        sys.path[:] = plain_path
        return added


class _OwnCodeGuard:
    """Ends an import before it runs code that is not an installed package's."""

    def __init__(self, path: list[str], reject: Callable[[str], NoReturn]) -> None:
        self._path, self._reject = path, reject
        self._is_searching = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        # A namespace package has no code of its own, so only its modules show whose it is.
        if self._is_searching or (path is not None and all(is_library(f"{p}/") for p in path)):
            return
        self._is_searching = True
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path) for each in others)), None)
        self._is_searching = False
        origin = spec.origin if spec is not None and spec.has_location else None
        if origin is None or is_library(origin):
            return
        # A library may generate modules, in a folder that it adds to the search path.
        if not any(origin.startswith(each + "/") for each in {*sys.path} - {*self._path}):
            self._reject(f"it would run {origin}, which is not in an installed package")


def describe_difference(record: dict[str, Any], settings: dict[str, Any], hooks: set[str]) -> str:
    """Says how a worker's state at an import differs from the server's, or nothing."""
    if difference := differing(settings, record["settings"]):
        return f"the script has changed {difference}"
    if others := record["hooks"] - hooks:
        return f"the script has hooked into imports, with {', '.join(sorted(others))}"
    return ""


def apply(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def is_hidden(module: str) -> bool:
    """A script sees these only once it has imported them."""
    return module.partition(".")[0] in LIBRARIES


def differing(one: dict[str, Any], other: dict[str, Any]) -> str:
    missing = object()
    names = (name for name in {*one, *other} if one.get(name, missing) != other.get(name, missing))
    return " and ".join(sorted(names))


def _has_threads() -> bool:
    """A pool that is made for forks, as OpenBLAS's is, ends its threads before each."""
    if _count_threads() == 1:
        return False
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    # A thread that has been joined shows for a moment longer.
    deadline = time.monotonic() + _THREAD_EXIT_TIMEOUT
    while _count_threads() > 1 and time.monotonic() < deadline:
        time.sleep(0.001)
    return _count_threads() > 1


def _count_threads() -> int:
    """Arrow's allocator starts one that only tidies up, and does without it after a fork."""
    count = 0
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm", "rb") as name:
            count += name.read() != b"jemalloc_bg_thd\n"
    return count


def _mappings() -> Iterator[tuple[str, str]]:
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            fields = os.fsdecode(line).rstrip("\n").split(None, 5)
            yield fields[1], fields[5] if len(fields) > 5 else ""


def _mapped_files() -> set[str]:
    return {file for modes, file in _mappings() if "x" in modes and os.path.isfile(file)}


def _resources() -> set[str]:
    """What the workers would share, where cold ones have their own: a GPU's driver, say."""
    found = {f"{target} open" for target in import_log.descriptors().values()}
    found |= {f"{file} mapped" for modes, file in _mappings() if modes[1] + modes[3] == "ws"}
    if has_root_handler():
        found.add("a handler on the root logger")
    return found | ({"a process running"} if import_log.has_children() else set())


def _named_in(library: str, variables: set[str]) -> list[str]:
    """Native code reads variables unseen, but it has to name them."""
    with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as text:
        return [name for name in variables if text.find(os.fsencode(name) + b"\0") >= 0]


def _listing(folder: str) -> set[str]:
    return set(os.listdir(folder)) - {"__pycache__"} if os.path.isdir(folder) else set()
