"""Fills the folder of scripts/pack-gpu-check."""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from bundle import GLIBC, is_binary
from sklearn.datasets import load_digits

from gpu_check.installation import EXAMPLE, LIBRARY, PACKED, SITE, unpack

# Both are pure Python, so the copies here serve any version of it.
_PACKAGES = ("cloudpickle", "tqdm")
_MAX_BYTES = 64 << 20


def _foreign_libraries(wheel: Path) -> list[str]:
    """Those that its binaries need, and that are part of neither the wheel nor glibc."""
    with tempfile.TemporaryDirectory() as folder:
        unpack(wheel, Path(folder))
        binaries = list(filter(is_binary, Path(folder).rglob("*")))
        listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True, timeout=60)
    needed = set(re.findall(r"(\S+) =>", listing.stdout)) - {binary.name for binary in binaries}
    return sorted(name for name in needed if not GLIBC.search(name))


def _copy_package(name: str, site: Path) -> None:
    for file in importlib.metadata.files(name) or ():
        if ".." not in file.parts and "__pycache__" not in file.parts:
            (site / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file.locate(), site / file)


def _write_digits(path: Path) -> None:
    """scikit-learn and SciPy would fill the folder, and the example uses only this data."""
    pixels, digits = load_digits(return_X_y=True)
    source = (
        "Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak "
        "(UCI Machine Learning Repository, 1998; CC BY 4.0)"
    )
    data = {"source": source, "pixels": pixels.astype(int).tolist(), "digits": digits.tolist()}
    path.write_text(json.dumps(data))


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/pack-gpu-check")
    parser.add_argument("folder", type=Path)
    parser.add_argument("wheel", type=Path)
    options = parser.parse_args()
    folder = options.folder
    packed = folder / LIBRARY.name / PACKED.name
    if options.wheel.suffix != ".whl" or not options.wheel.is_file():
        parser.error(f"{options.wheel} is not a wheel")
    if foreign := _foreign_libraries(options.wheel):
        parser.error(f"the wheel needs {', '.join(foreign)}; pass the one from scripts/release")
    if packed.is_dir():
        shutil.rmtree(packed.parent)
    elif folder.exists() and any(folder.iterdir()):
        parser.error(f"{folder} is not empty, and was not packed by this script")

    packed.mkdir(parents=True)
    shutil.copy(LIBRARY.parent / "gpu-check", folder)
    caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(LIBRARY / "gpu_check", packed.parent / "gpu_check", ignore=caches)
    for file in (options.wheel, EXAMPLE):
        shutil.copy(file, packed)
    for name in _PACKAGES:
        _copy_package(name, packed / SITE)
    _write_digits(packed / "digits.json")

    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    if size > _MAX_BYTES:
        raise SystemExit(f"error: {folder} has {size >> 20} MiB, more than {_MAX_BYTES >> 20}")
    print(f"{folder} has {size / 2**20:.1f} MiB. Run: python {folder}/gpu-check --logs DIR")


if __name__ == "__main__":
    main()
