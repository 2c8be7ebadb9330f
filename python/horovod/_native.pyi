"""The runtime's C API. Waits release the GIL and let signal handlers raise."""

from typing import Any, Callable

class Operation:
    """A submitted collective. Its buffers' owners live until it ends, even if this is dropped."""

    def wait(self) -> None: ...
    def wait_on_stream(self, stream: int, /) -> None: ...
    def poll(self) -> bool:
        """Whether it has ended, well or badly."""

    def cancel(self) -> None:
        """Ends a send or a receive, unless some of its bytes have moved."""

    def result(self, index: int, /) -> tuple[int, list[int], int, int]:
        """The result's rows, the rows from each member, the last rank to join, and the sender."""

    def copy_result(self, index: int, destination: int, stream: int, /) -> None: ...

def submit(
    kind: int,
    inputs: list[tuple[Any, int, tuple[int, ...], int, int]],
    outputs: list[tuple[Any, int, int]] | None,
    name: str | None,
    process_set: int,
    flags: int,
    device: int,
    stream: int,
    reduce_op: int = 0,
    prescale: float = 1.0,
    postscale: float = 1.0,
    root_or_peer: int = 0,
    splits: tuple[int, ...] | None = None,
    allocate: Callable[[int, int], int] | None = None,
    tag: int = 0,
    /,
) -> Operation:
    """See `Input` and `Output` in horovod.common._operation. Without outputs it works in place.

    `allocate(index, rows)` gives the address for a GPU result that does not fit its output.
    """

def check_results() -> None:
    """Waits for the GPU operations that streams wait for, and raises if one has failed."""

def acknowledge_failure() -> None:
    """Until the next init(), results that are lost no longer interrupt the main thread."""

def allreduce_shortcut(
    exchange_api: object,
    types: tuple[type, ...],
    is_special: Callable[[Any], bool],
    allocate_like: Callable[[Any], Any],
    /,
) -> Callable[..., tuple[Operation, tuple[Any, ...]] | None] | None:
    """Makes a `Backend.try_allreduce` from a tensor type's `__dlpack_c_exchange_api__`, if it can.

    That takes row-major tensors on the CPU, of a real dtype and of exactly these types, unless
    `is_special` holds for one.
    """

def shared_memory(size: int, /) -> tuple[object, int]:
    """The owner and the address of a block from hvd_alloc_shared, which ends with its owner."""

def init(peers: tuple[int, int, Callable[[bytes], bytes]] | None, on_main_thread: bool, /) -> None:
    """See `Peers` in horovod.common._peers."""

def shutdown() -> None: ...
def topology() -> tuple[int, int, int, int, int, int, bool]: ...
def membership() -> tuple[int, int, bool, bool, int]:
    """See `Membership` in horovod.common._job."""

def prepare_to_rejoin(commit: int, intact: bool, /) -> None: ...
def fail_job(reason: bytes, /) -> None: ...
def set_interceptor(
    function: Callable[[bytes, bytes, int, int], tuple[int, int, int, bytes]] | None, /
) -> None:
    """See hvd_interception in hvd.h.

    The function takes the name, signature, process set and result's size. It returns the addresses
    to replay from and to record to, which may be 0, a status, and the text of a refusal.
    """

def add_process_set(ranks: tuple[int, ...], /) -> int: ...
def remove_process_set(id: int, /) -> None: ...
def start_timeline(path: bytes, mark_cycles: bool, /) -> None: ...
def stop_timeline() -> None: ...

class CommunicatorError(Exception):
    """Its arguments are the hvd_status and the text."""

class Request:
    """An operation of a communicator. Its tensors live until it ends, even if this is dropped."""

    def wait(self, seconds: float, /) -> bool:
        """Whether it has ended by then. Raises CommunicatorError if it has failed."""

    def watch(self) -> None:
        """Makes take_ended() give its key once it has ended, unless a wait sees that first."""

    def cancel(self) -> bool: ...
    def result(self, index: int, /) -> tuple[int, list[int], int]:
        """The result's rows, the rows from each member, and the rank that a message came from."""

    def copy_result(self, index: int, destination: int, /) -> None: ...

class Communicator:
    """The caller keeps free() from running beside create() or abort()."""

    def create(
        self, ranks: tuple[int, ...], name: str, is_late: Callable[[], bool], /
    ) -> Communicator: ...
    def submit(
        self,
        kind: int,
        tensors: list[tuple[int, int, int, tuple[int, ...], int, Any]],
        key: int,
        reduce_op: int = 0,
        root_or_peer: int = -1,
        tag: int = 0,
        splits: tuple[int, ...] | None = None,
        /,
    ) -> Request:
        """Each tensor has the fields of an hvd_tensor, and then the owner of its memory.

        A key of 0 promises a wait at once, and the request cannot be watched.
        """

    def abort(self, reason: str, /) -> None: ...
    def free(self) -> None: ...

def init_communicator(
    rank: int,
    size: int,
    allgather: Callable[[bytes], bytes],
    name: str,
    is_late: Callable[[], bool],
    is_watched: bool,
    /,
) -> Communicator: ...
def take_ended(seconds: float, /) -> list[int]:
    """Waits that long for the keys of watched requests that have ended."""

def wake_taker() -> None:
    """Makes take_ended() give the key 0."""
