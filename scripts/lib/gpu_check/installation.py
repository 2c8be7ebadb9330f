"""Finds the hvdrun to check: the wheel of a packed folder, or else the one that is installed."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

LIBRARY = Path(__file__).resolve().parents[1]
# What pack.py adds beside this package.
PACKED = LIBRARY / "packed"
# A warm start preloads only what is in a folder of this name.
SITE = "site-packages"
EXAMPLE = (PACKED if PACKED.is_dir() else LIBRARY.parents[1] / "examples/pytorch") / "train.py"
# torch.compile needs a C compiler, and that needs its assembler and linker.
_SYSTEM_PATH = ["/usr/local/bin", "/usr/bin", "/bin", "/usr/sbin", "/sbin"]


@dataclass(frozen=True)
class Installation:
    hvdrun: str
    variables: dict[str, str]


def unpack(wheel: Path, site: Path) -> None:
    """Lays a wheel out as `pip install --target` does. The machine need not have pip."""
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            top, *rest = member.filename.split("/")
            if top.endswith(".data") and not member.is_dir():
                member.filename = "/".join(["bin"] * (rest[0] == "scripts") + rest[1:])
            os.chmod(archive.extract(member, site), 0o755)


def _link_nccl(site: Path) -> None:
    """The runtime looks for NVIDIA's wheel beside its own, where a real installation has it."""
    nvidia = importlib.util.find_spec("nvidia")
    for folder in (nvidia and nvidia.submodule_search_locations) or ():
        if Path(folder, "nccl").is_dir():
            (site / "nvidia").mkdir()
            (site / "nvidia/nccl").symlink_to(Path(folder, "nccl"))
            return


def prepare(scratch: Path) -> Installation:
    modules, programs = [str(LIBRARY)], [str(Path(sys.executable).parent)]
    for wheel in PACKED.glob("*.whl"):
        site = scratch / SITE
        unpack(wheel, site)
        _link_nccl(site)
        modules += [str(site), str(PACKED / SITE)]
        programs.insert(0, str(site / "bin"))
    variables = {
        "PATH": [*programs, os.environ.get("PATH"), *_SYSTEM_PATH],
        "PYTHONPATH": [*modules, os.environ.get("PYTHONPATH")],
    }
    joined = {name: os.pathsep.join(filter(None, parts)) for name, parts in variables.items()}
    hvdrun = shutil.which("hvdrun", path=joined["PATH"])
    if hvdrun is None:
        raise FileNotFoundError(f"hvdrun is neither beside {sys.executable} nor on PATH")
    return Installation(hvdrun, joined)
