"""Dependencies point one way. docs/architecture.md says what each folder is for."""

import ast
import re

from support import ROOT

# A worker links these and no other part of proto/, since the rest brings gRPC.
WORKER = [
    "common/",
    "proto/debugging.h",
    "proto/frames.h",
    "proto/flight_recorder.h",
    "proto/python_state.h",
]
C_API = "runtime/include/"
BINDING = [C_API, "python/submit.h"]
CONFIG = ["text", "options", "hosts", "requirements", "agent", "job"]
BELOW_LAUNCHER = ["common/", "proto/", "rpc/", "http/", "config/", "agent/", "daemon/"]
LAUNCHER = ["policy", "output", "history", "hosts", "monitor", "job", "node"]


def layers(parent, names, below_all):
    """Each of those folders may include the ones before it."""
    folders = [f"{parent}{name}/" for name in names]
    return {folder: below_all + folders[:height] for height, folder in enumerate(folders)}


MAY_INCLUDE = {
    "common/": [],
    "proto/": ["common/"],
    "rpc/": ["common/", "proto/"],
    "http/": ["common/"],
    "config/": ["common/"],
    **layers("config/", CONFIG, ["common/", "config/job_spec.h"]),
    "agent/": ["common/", "proto/", "rpc/"],
    "daemon/": ["common/", "proto/", "rpc/", "http/", "config/", "agent/"],
    **layers("launcher/", LAUNCHER, BELOW_LAUNCHER),
    "ui/": [*BELOW_LAUNCHER, "launcher/"],
    "cli/": [*BELOW_LAUNCHER, "launcher/", "ui/"],
    "runtime/": WORKER,
    "python/native/": BINDING,
    "python/xla/": [*BINDING, "python/step_counts.h"],
    "python/tensorflow_bridge/": [
        *BINDING,
        "python/step_counts.h",
        "common/text.h",
        "runtime/base/thread.h",
    ],
}

# The parts of runtime/. Each may include those of earlier rows, but not its neighbours.
RUNTIME = [
    ["base/"],
    ["kernels/", "transport/peer_table."],
    ["transport/layout.", "transport/link."],
    ["transport/shm/", "transport/tcp/", "transport/failure/"],
    ["transport/remote_peers.", "transport/control_links."],
    ["transport/peers."],
    ["transport/process_group.", "collectives/", "bootstrap/"],
    ["transport/message_links.", "engine/tracing/", "engine/request."],
    ["engine/operation."],
    ["engine/execution/", "engine/tracer.", "engine/name_table."],
    ["engine/negotiation/"],
    ["engine/"],
    ["engine/messaging/"],
    ["gpu/libraries/"],
    ["gpu/device/"],
    ["gpu/nccl/"],
    ["gpu/", "include/"],
    ["api/"],
]
RUNTIME_HEIGHTS = {f"runtime/{part}": height for height, row in enumerate(RUNTIME) for part in row}
# Only these parts may include those two, so no collective sees them, even through another header.
RUNTIME_USERS = {
    "runtime/transport/tcp/": (
        "runtime/transport/process_group.",
        "runtime/transport/message_links.",
        "runtime/bootstrap/",
        "runtime/api/",
    ),
    "runtime/transport/failure/": ("runtime/transport/process_group.",),
}

# Each may import those of earlier rows, but not its neighbours.
PYTHON = [
    ["_buckets", "_counts"],
    ["_native", "data", "runner"],
    ["common", "_cluster"],
    ["numpy", "ray", "_check_build", "_torch_backend"],
    ["_variables"],
    ["torch", "tensorflow", "jax", "mxnet"],
    ["_keras"],
    ["keras", "tensorflow.keras"],
    ["spark", "_bench", "_burn_in"],
]
HEIGHTS = {f"horovod.{name}.": height for height, row in enumerate(PYTHON) for name in row}


def test_native_code_includes_only_the_layers_below_it():
    wrong = []
    for folder, allowed in MAY_INCLUDE.items():
        paths = [path for end in ("c", "cpp", "h") for path in (ROOT / folder).rglob(f"*.{end}")]
        assert paths, folder
        for path in paths:
            for header in re.findall(r'^#include "(.+/.+)"', path.read_text(), re.MULTILINE):
                if not header.startswith((folder, *allowed)):
                    wrong.append(f"{path.relative_to(ROOT)} includes {header}")
    assert not wrong


def runtime_part(path: str) -> str:
    parts = [part for part in RUNTIME_HEIGHTS if path.startswith(part)]
    assert parts, f"{path} is in no layer"
    return max(parts, key=len)


def test_the_runtime_includes_only_the_parts_below_it() -> None:
    wrong = []
    for path in [*(ROOT / "runtime").rglob("*.h"), *(ROOT / "runtime").rglob("*.cpp")]:
        user = runtime_part(str(path.relative_to(ROOT)))
        for header in re.findall(r'^#include "(runtime/.+)"', path.read_text(), re.MULTILINE):
            used = runtime_part(header)
            is_below = RUNTIME_HEIGHTS[used] < RUNTIME_HEIGHTS[user]
            if used != user and not (is_below and user in RUNTIME_USERS.get(used, [user])):
                wrong.append(f"{path.relative_to(ROOT)} includes {header}")
    assert not wrong


def part_of(module):
    return max((part for part in HEIGHTS if f"{module}.".startswith(part)), key=len, default=None)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_python_code_imports_only_the_layers_below_it():
    wrong = []
    source = ROOT / "python"
    for path in set((source / "horovod").rglob("*.py")) - {source / "horovod/__init__.py"}:
        user = part_of(".".join(path.relative_to(source).with_suffix("").parts))
        assert user, f"{path} is in no layer"
        for used in filter(None, map(part_of, imports(path))):
            if used != user and HEIGHTS[used] >= HEIGHTS[user]:
                wrong.append(f"{path.relative_to(ROOT)} imports {used[:-1]}")
    assert not wrong
