"""The exceptions that every framework module raises.

A bad argument is a `ValueError`, and nothing was sent. That includes a dtype, a root, splits, a
name in flight, and a set that the caller is not in.
"""


class HorovodInternalError(RuntimeError):
    """A collective failed. Unless it is a mismatch, only shutdown() and init() recover from it.

    A rank died or left, the job stalled, or `init()` was not called.
    """


class HorovodMismatchError(HorovodInternalError):
    """Ranks disagree about an operation. All of them get this, and the runtime stays usable.

    It names the tensor, the ranks, and both values of the shape, dtype, op, scale, root or device.
    If a rank had [launched the operation ahead](gpu.md#launching-ahead), the error lasts until
    `shutdown()`.
    """


class HostsUpdatedInterrupt(RuntimeError):
    """The hosts of an elastic job have changed."""

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class WorkerDismissed(SystemExit):
    """An elastic job goes on without this process, which exits quietly with status 0."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.code = 0


class HorovodVersionMismatchError(ImportError):
    """Never raised, since nothing here is built against a framework. Scripts may catch it."""

    def __init__(self, name: str, version: str, installed_version: str) -> None:
        super().__init__(f"{name} is at version {version}, but {installed_version} was expected")
        self.name = name
        self.version = version
        self.installed_version = installed_version
