"""Whether the host waits for the device in a steady step, and when the buckets leave."""

from __future__ import annotations

import json
import time
import warnings
from typing import Any, Callable

import torch
from torch import Tensor, nn

import horovod.torch as hvd
from gpu_check.ranks.context import WARM_UP_STEPS, Context, Skip, note, require, target
from gpu_check.ranks.device import occupy_stream, on_device, wait_for_device
from gpu_check.ranks.loops import BARE, HVDRUN, make_step


def _waits_in(action: Callable[[], object]) -> int:
    """Counts the waits that PyTorch makes. It knows nothing of the runtime's own."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        action()
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def _runs_ahead(action: Callable[[], object]) -> bool:
    """Whether it returns while earlier work still runs, which any wait would prevent."""
    event: Any = torch.cuda.Event
    earlier = event()
    torch.cuda.synchronize()
    occupy_stream(0.3)
    earlier.record()
    action()
    return not earlier.query()


def count_waits(context: Context, *loops: str) -> None:
    if not context.on_gpu:
        raise Skip("the CPU has no device to wait for")
    with on_device(context) as device:
        read = torch.ones((), device=device).item
        require(_waits_in(read) > 0 and not _runs_ahead(read), "a known wait went unnoticed")
        for loop in loops:
            waits, ahead = {}, {}
            for wrapper in (BARE, HVDRUN):
                step = make_step(context, device, loop, wrapper)
                for _ in range(WARM_UP_STEPS):
                    step()
                waits[wrapper], ahead[wrapper] = _waits_in(step), _runs_ahead(step)
            text = ", ".join(
                f"{name} waits {count} times and {'runs' if ahead[name] else 'does not run'} ahead"
                for name, count in waits.items()
            )
            note(f"{loop}: {text}", **{loop: {"waits": waits, "runs_ahead": ahead}})
            is_met = waits[HVDRUN] <= waits[BARE] and ahead[HVDRUN] >= ahead[BARE]
            target(is_met, f"with {loop}, the host waits for the device more than on a bare model")


_backward_ends: list[float] = []
# The pause lets the timeline record all that was submitted before the end.
_PAUSE_SECONDS = 0.05


# These are custom operators so that they stay inside a compiled graph, which a hook does not.
@torch.library.custom_op("gpu_check::record_end", mutates_args=())
def _record_end(grad: Tensor) -> Tensor:
    _backward_ends.append(time.time())
    time.sleep(_PAUSE_SECONDS)
    return grad.clone()


@torch.library.custom_op("gpu_check::enter", mutates_args=())
def _enter(batch: Tensor) -> Tensor:
    return batch.clone()


_record_end.register_fake(lambda grad: torch.empty_like(grad))
_enter.register_fake(lambda batch: torch.empty_like(batch))
_enter.register_autograd(lambda _, grad: _record_end(grad))


class _EndOfBackward(nn.Module):
    def forward(self, batch: Tensor) -> Any:
        return _enter(batch)


def _bucket_times(events: list[dict[str, Any]]) -> list[float]:
    """When each bucket first shows in a timeline, in seconds since the epoch."""
    rows = {e["pid"]: e["args"] for e in events if e.get("name") == "process_name"}
    origin = rows.pop(0)["start_time_since_epoch_in_micros"]
    starts: dict[int, float] = {}
    for event in events:
        if event.get("ph") == "B" and ".bucket" in rows[event["pid"]]["name"]:
            starts.setdefault(event["pid"], (origin + event["ts"]) / 1e6)
    return sorted(starts.values())


def time_buckets(context: Context, loop: str) -> None:
    path = context.folder / "timeline.json"
    with on_device(context) as device:
        step = make_step(context, device, loop, HVDRUN, _EndOfBackward())
        for _ in range(WARM_UP_STEPS):
            step()
        wait_for_device(context)
        hvd.start_timeline(str(path))
        step()
        wait_for_device(context)
        hvd.stop_timeline()
        if hvd.rank() == 0:
            starts = _bucket_times(json.loads(path.read_text()))
            require(starts, "the timeline shows no bucket")
            offsets = [(start - _backward_ends[-1]) * 1e3 for start in starts]
            early = [offset for offset in offsets if offset < _PAUSE_SECONDS * 1e3]
            text = f"{len(early)} of {len(starts)} buckets leave before the backward pass ends"
            times = ", ".join(f"{offset:+.1f}" for offset in early)
            note(f"{text}, at {times} ms" if early else text, buckets=len(starts), early_ms=early)
            target(bool(early) or len(starts) == 1, "no bucket leaves during the backward pass")
