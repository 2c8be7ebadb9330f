"""Host discovery for RayExecutor's elastic mode."""

from __future__ import annotations

from horovod.ray._discovery import Churn, slots_by_address
from horovod.ray._job import Resources
from horovod.runner.elastic.discovery import HostDiscovery

__all__ = ["RayHostDiscovery", "TestDiscovery"]


class RayHostDiscovery(HostDiscovery):
    """Each live node has as many slots as its total resources allow, whoever uses them now.

    This is the default.
    """

    def __init__(
        self, use_gpu: bool = False, cpus_per_worker: float = 1, gpus_per_worker: float | None = 1
    ) -> None:
        self.use_gpu = use_gpu
        self.cpus_per_worker = cpus_per_worker
        self.gpus_per_worker = gpus_per_worker

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        gpus = (self.gpus_per_worker or 1) if self.use_gpu else 0
        return slots_by_address(Resources(self.cpus_per_worker, gpus))


class TestDiscovery(RayHostDiscovery):
    """Hides or restores a random node every `change_frequency_s`, to try out elastic training.

    It never kills one.
    """

    __test__ = False

    def __init__(
        self,
        min_hosts: int,
        max_hosts: int,
        change_frequency_s: float,
        use_gpu: bool = False,
        cpus_per_worker: float = 1,
        gpus_per_worker: float | None = 1,
        verbose: bool = True,
        _graceful: bool = True,
    ) -> None:
        super().__init__(use_gpu, cpus_per_worker, gpus_per_worker)
        self._churn = Churn(min_hosts, max_hosts, change_frequency_s, verbose)

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        return self._churn.apply(super().find_available_hosts_and_slots())
