"""What hvdrun loads into every Python worker, to explain the stalls of scripts that never call it.

At the start it only registers a signal for stacks and a hook for breakpoint(), and waits for
imports. proto/python_state.h has the other half of the variables and signals here. This module
imports only what Python has loaded anyway or has built in, because every worker pays for that.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import faulthandler
import os
import sys

# gevent replaces these in their module, where the monitor needs a real thread.
from _thread import RLock as RLock
from _thread import get_ident as get_ident
from _thread import start_new_thread as start_new_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

DUMP_THREAD, DUMP_ALL_THREADS, SEND_STACKS, MEASURE, TRACE = (
    _signal.SIGRTMIN + n for n in range(9, 14)
)

#: By module: the function whose return means that the training so far is safe from a failure.
CHECKPOINT_FUNCTIONS = {
    "horovod.common.elastic._state": "State._save_commit",
    "horovod.torch.checkpoint._writer": "SnapshotWriter.finish",
    "keras.src.saving.saving_api": "save_model",
    "keras.src.models.model": "Model.save_weights",
    "orbax.checkpoint.checkpoint_manager": "CheckpointManager.save",
    "tensorflow.python.checkpoint.checkpoint_management": "CheckpointManager.save",
    "torch.serialization": "save",
}
# The modules of ours whose patch() gets each of these, once it has been imported.
_PATCHES = {
    "accelerate.state": ["accelerate"],
    "horovod.common._basics": ["monitor"],
    "pdb": ["debugger"],
    "torch.distributed.distributed_c10d": ["monitor", "backend", "timeouts"],
    **{name: ["progress"] for name in CHECKPOINT_FUNCTIONS},
}
_FOR_CHILDREN = ("backend", "debugger")
#: Those that this worker was started with, whatever the script does to os.environ.
variables: dict[str, str] = {}


def start() -> None:
    if "HVDRUN_FORK_SERVER" in os.environ or "HVDRUN_IMPORT_LOG" in os.environ:
        import atexit

        from _hvdrun.quick_exit import exit_quickly_after_lost_peer

        atexit.register(exit_quickly_after_lost_peer)  # The first to be registered runs last.
    if "HVDRUN_FORK_SERVER" in os.environ:
        _serve_forks()
    import_log = os.environ.pop("HVDRUN_IMPORT_LOG", None)
    variables.update(os.environ)
    # A server would run the whole command, so a Python that the command has started logs nothing.
    if import_log and os.environ["HVDRUN_STACK"].startswith(f"/proc/{os.getppid()}/"):
        from _hvdrun.import_log import ImportLog

        sys.meta_path.insert(0, ImportLog(import_log))
    stack_file = os.open(os.environ["HVDRUN_STACK"], os.O_WRONLY | os.O_APPEND)
    # These handlers run in C, so they answer even while a thread holds the GIL.
    faulthandler.register(DUMP_THREAD, stack_file, all_threads=False)
    faulthandler.register(DUMP_ALL_THREADS, stack_file, all_threads=True)
    sys.breakpointhook = _BreakpointHook()
    # A data loader's process gets no more than that, but a script may start its own ranks.
    if is_rank() or replaces_gloo():
        sys.meta_path.insert(0, _ImportWatcher())


def _serve_forks() -> None:
    """Returns only in a worker. Python would otherwise go on to run the script in the server."""
    try:
        from _hvdrun import fork_server

        sys.meta_path.insert(0, watcher := _ImportWatcher())
        fork_server.serve()
        sys.meta_path.remove(watcher)
    except BaseException as error:
        try:
            print(f"hvdrun: a warm start has failed: {error!r}", file=sys.stderr, flush=True)
        finally:
            os._exit(126)


def is_rank() -> bool:
    """The rank is the first process to import a framework. Those above it are only wrappers."""
    return os.environ.get("HVDRUN_RANK_PID") in (None, str(os.getpid()))


def replaces_gloo() -> bool:
    return os.environ.get("HVDRUN_REPLACE_GLOO") == "1"


def uses_horovod() -> bool:
    """That package also has a back end and a storage for torch.distributed, which do not count."""
    if "horovod.torch.checkpoint" in sys.modules:
        return bool(sys.modules["horovod.torch"].is_initialized())
    is_backend = "horovod._torch_backend" in sys.modules
    return ("horovod.common._basics" if is_backend else "horovod") in sys.modules


def _patches_for(name: str) -> list[str]:
    return [each for each in _PATCHES.get(name, ()) if each in _FOR_CHILDREN or is_rank()]


def _patch(module: Any) -> None:
    for name in _patches_for(module.__name__):
        try:
            __import__(f"_hvdrun.{name}", fromlist=["patch"]).patch(module)
        except Exception as error:
            print(f"hvdrun: cannot watch {module.__name__}: {error!r}", file=sys.stderr)


class _BreakpointHook:
    # A debugger stops in the frame that has called it, so no frame of ours may be in between.
    @property
    def __call__(self) -> Any:
        from _hvdrun.debugger import prepare_hook

        return prepare_hook()


class _ImportWatcher:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name in ("torch", "horovod") and variables:
            os.environ.setdefault("HVDRUN_RANK_PID", str(os.getpid()))
        if not _patches_for(name):
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)
        if spec is not None:
            loader: Any = spec.loader
            plain_exec = loader.exec_module

            def exec_module(module: Any) -> None:
                plain_exec(module)
                if module.__name__ == name:  # An archive has one loader for many modules.
                    _patch(module)

            loader.exec_module = exec_module
        return spec
