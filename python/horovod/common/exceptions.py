"""The exceptions that every framework module raises."""


class HorovodInternalError(RuntimeError):
    """A collective failed. Unless it is a mismatch, only shutdown() and init() recover from it."""


class HorovodMismatchError(HorovodInternalError):
    """Ranks disagree about an operation. All of them get this, and the runtime stays usable."""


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
