"""Gives an unpacked wheel the shared libraries that it needs, and the licences of all it holds.

auditwheel cannot do the first for us. It would put a Python script in front of the executable,
and it never bundles libstdc++, of which conda-forge's libraries need a newer one than old hosts.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

GLIBC = re.compile(r"(lib(c|dl|m|pthread|rt)\.so|ld-linux|ld64\.so)")
# auditwheel takes any need for libstdc++'s symbol versions as a demand on the host, even where the
# wheel meets it. So the bundled copy's get names of their own, which have the same ELF hashes.
PRIVATE_VERSIONS = {b"GLIBCXX_3.4": b"GLHRCXX_3.4", b"CXXABI_1.3": b"CXWQBI_1.3"}
# GCC's packages lack the texts of their licence. These are where others in the toolchain have them.
GCC_LICENCE = "GPL-3.0-only WITH GCC-exception-3.1"
GCC_TEXTS = {"ld_impl_linux-": "COPYING3", "gcc_impl_linux-": "RUNTIME.LIBRARY.EXCEPTION"}

#: conda's record of an installed package.
Package = dict[str, Any]


def output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def needed(binary: Path) -> list[str]:
    return [n for n in output("patchelf", "--print-needed", binary).split() if not GLIBC.match(n)]


def is_binary(path: Path) -> bool:
    return path.is_file() and path.read_bytes()[:4] == b"\x7fELF"


def private(name: str) -> str:
    """A name that the host's own plugins, such as those that look up users, cannot ask for."""
    return name.replace(".so", "-hvdrun.so", 1)


def search_only(binary: Path, folders: Iterable[str]) -> None:
    """Unlike a RUNPATH, an RPATH comes before the LD_LIBRARY_PATH that a cluster's modules set."""
    output("patchelf", "--remove-rpath", binary)
    if path := ":".join(folders):
        output("patchelf", "--force-rpath", "--set-rpath", path, binary)


def bundle_libraries(wheel: Path, toolchain: Path) -> set[Path]:
    """Returns the files that it took from the toolchain."""
    for binary in filter(is_binary, (wheel / "horovod").rglob("*")):
        # These are loaded beside the frameworks, which bring their own of everything.
        if foreign := set(needed(binary)) - {"libhvd.so"}:
            raise SystemExit(f"error: {binary.name} may need only glibc, but needs {foreign}")
        folders = output("patchelf", "--print-rpath", binary).strip().split(":")
        search_only(binary, [folder for folder in folders if folder.startswith("$ORIGIN")])

    # Installers put data/ at the prefix, so there one relative path holds in the wheel and out.
    # Not lib/, which `pip install --target` leaves out.
    (data,) = wheel.glob("*.data")
    programs, libraries = data / "data/bin", data / "data/libexec/hvdrun"
    libraries.mkdir(parents=True)
    (data / "scripts").rename(programs)

    taken = set()
    queue = list(programs.iterdir())
    for binary in queue:
        # The executable has a stub in place of ICU's data: see config/text/text_file.cpp.
        for name in needed(binary):
            if name.startswith("libicudata."):
                output("patchelf", "--remove-needed", name, binary)
        names = needed(binary)
        for name in names:
            copy = libraries / private(name)
            if not copy.exists():
                original = (toolchain / "lib" / name).resolve(strict=True)
                output("strip", "--strip-unneeded", "-o", copy, original)
                output("patchelf", "--set-soname", copy.name, copy)
                taken.add(original)
                queue.append(copy)
        if names:
            changes = [word for n in names for word in ("--replace-needed", n, private(n))]
            output("patchelf", *changes, binary)
        folder = os.path.join("$ORIGIN", os.path.relpath(libraries, binary.parent))
        search_only(binary, [folder] if names else [])
    for old, new in PRIVATE_VERSIONS.items():
        replace_in_binaries(data, old, new)
    return taken


def replace_in_binaries(folder: Path, old: bytes, new: bytes) -> None:
    if len(old) != len(new):
        raise SystemExit(f"error: {new!r} does not fit in the place of {old!r}")
    for binary in filter(is_binary, folder.rglob("*")):
        binary.write_bytes(binary.read_bytes().replace(old, new))


def forget_toolchain(wheel: Path, toolchain: Path) -> None:
    """OpenSSL loads settings and plugins from its prefix, which elsewhere may be anybody's."""
    prefix = bytes(toolchain)
    replace_in_binaries(wheel, prefix, b"/dev/null".ljust(len(prefix), b"/"))


def build_inputs(build: Path) -> set[Path]:
    """Every file from outside the project that the compiler or the linker says it has read."""
    lines = set(output("ninja", "-C", build, "-t", "deps").splitlines())
    inputs = {(build / line.strip()).resolve() for line in lines if line.startswith(" ")}
    if not any(path.name == "libstdc++.a" for path in inputs):
        raise SystemExit(f"error: {build} does not record what the linker read")
    return {path for path in inputs if not path.is_relative_to(build.parent)}


def owners(files: set[Path], packages: list[Package], toolchain: Path) -> list[Package]:
    holdings = [(package, {toolchain / name for name in package["files"]}) for package in packages]
    if strays := files.difference(*(held for _, held in holdings)):
        raise SystemExit(f"error: no licence is known for {min(strays)}, which no package has")
    return [package for package, held in holdings if held & files]


def own_texts(package: Package, toolchain: Path) -> list[Path]:
    texts = sorted(Path(package["extracted_package_dir"], "info/licenses").rglob("*"))
    texts += [toolchain / name for name in package["files"] if "share/licenses/" in name]
    return [text for text in texts if text.is_file()]


def licence_texts(package: Package, packages: list[Package], toolchain: Path) -> list[Path]:
    if package["license"] != GCC_LICENCE:
        return own_texts(package, toolchain)
    texts = []
    for start, name in GCC_TEXTS.items():
        (holder,) = (other for other in packages if other["name"].startswith(start))
        (text,) = (text for text in own_texts(holder, toolchain) if text.name == name)
        texts.append(text)
    return texts


def add_licences(wheel: Path, files: set[Path], toolchain: Path) -> None:
    """Adds the licence of each package that one of `files` belongs to, and an index of them."""
    (info,) = wheel.glob("*.dist-info")
    folder = info / "licenses/third-party"
    packages = [json.loads(p.read_text()) for p in sorted(toolchain.glob("conda-meta/*.json"))]
    index = ["The binaries hold, or were compiled against, these packages of conda-forge.", ""]
    for package in owners(files, packages, toolchain):
        name = package["name"]
        texts = licence_texts(package, packages, toolchain)
        if not texts:
            raise SystemExit(
                f"error: found no licence text for {name}. If conda's package cache was cleaned, "
                f"remove {toolchain} and try again."
            )
        (folder / name).mkdir(parents=True)
        for text in texts:
            copy = folder / name / text.name
            while copy.exists():
                copy = copy.with_name(f"_{copy.name}")
            shutil.copyfile(text, copy)
        index.append(f"{name} {package['version']} {package['build']}: {package['license']}")
    (folder / "INDEX").write_text("\n".join(index) + "\n")

    added = sorted(path for path in folder.rglob("*") if path.is_file())
    fields = "".join(f"License-File: {path.relative_to(folder.parent)}\n" for path in added)
    own = "License-File: LICENSE\n"
    metadata = info / "METADATA"
    metadata.write_text(metadata.read_text().replace(own, own + fields, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path, help="the unpacked wheel")
    parser.add_argument("toolchain", type=Path, help="the conda environment that built it")
    parser.add_argument("build", type=Path, help="Ninja's folder, at the top of the sources")
    options = parser.parse_args()
    toolchain = options.toolchain.resolve()

    files = build_inputs(options.build.resolve()) | bundle_libraries(options.wheel, toolchain)
    forget_toolchain(options.wheel, toolchain)
    add_licences(options.wheel, files, toolchain)


if __name__ == "__main__":
    main()
