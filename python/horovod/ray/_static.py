"""A fixed set of actors that outlive the calls made on them, and the launcher that joins them."""

from __future__ import annotations

import atexit
import contextlib
import threading
from collections import Counter
from typing import Any, Callable

import ray

from horovod._cluster.tunnel import Channel, Message
from horovod.common.exceptions import HorovodInternalError
from horovod.ray._job import Executable, RayJob, leave_job
from horovod.ray._placement import Reservation, Shape

# After one rank's exception, for the others to end their calls by themselves.
_SECONDS_TO_FOLLOW = 2
# For them to do so once the launcher has failed their collectives.
_SECONDS_TO_NOTICE = 5


def _name_hosts(nodes: list[str]) -> dict[str, str]:
    """Node ids by a name that people can read."""
    address = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    uses = Counter(address[node] for node in nodes)
    return {address[node] if uses[address[node]] == 1 else node: node for node in nodes}


class _Session:
    """One run of the launcher. The actors can call init() for as long as it lasts."""

    def __init__(self, reservation: Reservation) -> None:
        self._reservation = reservation
        self._hosts = _name_hosts(list(reservation.nodes))
        self._proxies: dict[int, Channel] = {}
        self._variables: dict[int, dict[str, str]] = {}
        self.aborted = False
        self.job = RayJob(self)
        # Ahead of Ray's own handler, which would make the end of a script look like a failure.
        atexit.register(self.close)

    def form(self, settings: Any) -> list[dict[str, str]]:
        """Returns the variables of each rank."""
        size = len(self._reservation.workers)
        slots = {host: len(self._reservation.nodes[node]) for host, node in self._hosts.items()}
        self.job.launch_proxies(settings, slots, size)
        self.job.run_until(lambda: len(self._proxies) == size or self.job.over())
        if self.job.over():
            self.job.results()
        return [self._variables[rank] for rank in range(size)]

    def abort(self, rank: int, error: BaseException) -> None:
        """Has the launcher fail the others' collectives and init(), and name this rank."""
        cause = getattr(error, "cause", None) or error
        self.aborted = True
        self._proxies[rank].send(error=f"{type(cause).__name__}: {cause}")

    def watch(self, calls: list[Any]) -> None:
        """For calls that nobody else waits for: lets no rank wait for one that has failed."""
        pending = calls
        while pending and not self.job.over() and ray.is_initialized():
            ended, pending = ray.wait(pending, timeout=1, fetch_local=False)
            try:
                ray.get(ended if pending else [])
            except (ray.exceptions.RayTaskError, ray.exceptions.RayActorError) as error:
                if not _all_end(calls, _SECONDS_TO_FOLLOW):
                    self.abort(calls.index(ended[0]), error)
                return

    def close(self) -> None:
        atexit.unregister(self.close)
        try:
            for channel in self._proxies.values():
                channel.send(result=None)
            if len(self._proxies) == len(self._reservation.workers):
                self.job.run_until(self.job.over, _SECONDS_TO_NOTICE)
        finally:
            self.job.close()

    def agent_requested(self, host: str) -> None:
        self.job.start_agent(host, self._hosts[host])

    def connected(self, channel: Channel, hello: Message) -> None:
        rank = int(hello["variables"]["HOROVOD_RANK"])
        self._proxies[rank], self._variables[rank] = channel, hello["variables"]
        channel.send(watch=self._reservation.workers[rank].pid)

    def disconnected(self, channel: Channel, last_message: Message | None) -> None:
        """The launcher sees that too, and ends."""


def _errors(calls: list[Any]) -> dict[int, BaseException]:
    """Those of the calls that have ended, by rank."""
    ended, errors = set(ray.wait(calls, num_returns=len(calls), timeout=0)[0]), {}
    for rank, call in enumerate(calls):
        try:
            if call in ended:
                ray.get(call)
        except ray.exceptions.RayError as error:
            errors[rank] = error
    return errors


def _all_end(calls: list[Any], seconds: float) -> bool:
    return not ray.wait(calls, num_returns=len(calls), timeout=seconds)[1]


class StaticWorkers:
    def __init__(self, settings: Any, shape: Shape) -> None:
        self._settings, self._shape = settings, shape
        self._reservation: Reservation | None = None
        self._session: _Session | None = None
        self._variables: dict[str, str] = {}

    def start(self, executable: Executable, variables: dict[str, str]) -> None:
        self._variables = variables
        self._reservation = Reservation(self._shape, self._settings.placement_group_timeout_s)
        try:
            self._gather([actor.start_executable.remote(*executable) for actor in self._actors()])
        except BaseException:
            self.shutdown()
            raise

    def submit(self, work: Callable[[Any], Any]) -> list[Any]:
        calls = self._begin(work)
        assert self._session is not None
        threading.Thread(target=self._session.watch, args=(calls,), daemon=True).start()
        return calls

    def execute(self, work: Callable[[Any], Any], _callbacks: object = None) -> list[Any]:
        return self._gather(self._begin(work))

    def execute_single(self, work: Callable[[Any], Any]) -> Any:
        return self._gather(self._begin(work, 1))[0]

    def shutdown(self) -> None:
        reservation, self._reservation = self._reservation, None
        if reservation is None:
            return
        try:
            if ray.is_initialized():
                # It completes a timeline. An actor that is still busy goes without.
                leaving = [worker.actor.execute.remote(leave_job) for worker in reservation.workers]
                _all_end(leaving, _SECONDS_TO_FOLLOW)
            self._end_session()
        finally:
            reservation.release()

    def abandon(self) -> None:
        """Shuts down once the calls under way have ended. The garbage collector must not wait."""

        def when_idle(reservation: Reservation) -> None:
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get([worker.actor.execute.remote(leave_job) for worker in reservation.workers])
            self.shutdown()

        if self._reservation is not None and ray.is_initialized():
            threading.Thread(target=when_idle, args=(self._reservation,), daemon=True).start()

    def _begin(self, work: Callable[[Any], Any], ranks: int | None = None) -> list[Any]:
        """Starts `work` on the first `ranks` ranks, or on all."""
        actors, shared = self._actors()[:ranks], ray.put(work)
        return [actor.execute.remote(shared) for actor in actors]

    def _end_session(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.close()

    def _actors(self) -> list[Any]:
        """By rank, and ready for init()."""
        if self._reservation is None:
            raise RuntimeError("the executor has no workers; call start() first")
        if self._session is not None and self._session.aborted:
            self._end_session()
        if self._session is None:
            self._form_session(self._reservation)
        elif self._session.job.over():
            job = self._session.job
            self._end_session()
            job.results()
        return [worker.actor for worker in self._reservation.workers]

    def _form_session(self, reservation: Reservation) -> None:
        ray.get([worker.actor.execute.remote(leave_job) for worker in reservation.workers])
        self._session = _Session(reservation)
        try:
            updates = []
            for worker, variables in zip(reservation.workers, self._session.form(self._settings)):
                variables["HOROVOD_HOSTNAME"] = worker.node
                if worker.gpus:
                    gpus = [gpu for other in reservation.nodes[worker.node] for gpu in other.gpus]
                    variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
                updates.append(
                    worker.actor.update_env_vars.remote({**variables, **self._variables})
                )
            ray.get(updates)
        except BaseException:
            self._end_session()
            raise

    def _gather(self, calls: list[Any]) -> list[Any]:
        assert self._session is not None
        session, pending = self._session, calls
        results: dict[Any, Any] = {}
        try:
            while pending and not session.job.over():
                ended, pending = ray.wait(pending, timeout=0.2)
                results.update(zip(ended, ray.get(ended)))
        except ray.exceptions.RayError as error:
            raise self._root_cause(session, calls, calls.index(ended[0]), error) from None
        except BaseException:
            self.shutdown()  # Ray has no other way to stop an actor's call.
            raise
        if pending:
            raise self._root_cause(session, calls, None, None)
        return [results[call] for call in calls]

    def _root_cause(
        self, session: _Session, calls: list[Any], rank: int | None, error: BaseException | None
    ) -> BaseException:
        """After a failure, frees the ranks that wait for it, and picks the error to raise."""
        ended = _all_end(calls, _SECONDS_TO_FOLLOW)
        if not ended and rank is not None and error is not None:
            session.abort(rank, error)
            _all_end(calls, _SECONDS_TO_NOTICE)
        # Prefer a rank's own error, then the launcher's report, then a secondary failure.
        errors = [error] if error is not None else []
        errors += _errors(calls).values()
        causes = [each for each in errors if not isinstance(each, HorovodInternalError)]
        if session.job.over() or not ended:
            self._end_session()
            try:
                session.job.results()
            except RuntimeError as report:
                causes.append(report)
        if error is None and not ended:  # As after `hvdrun stop`.
            self.shutdown()
        return (causes + errors)[0]
