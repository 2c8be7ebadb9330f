"""A release stops rather than leave out a licence."""

import json
import runpy

import pytest
from support import ROOT

add_licences = runpy.run_path(str(ROOT / "scripts/lib/bundle.py"))["add_licences"]


@pytest.fixture
def toolchain(tmp_path):
    """Has three packages with a header each. Only `bare` has no licence text."""
    (tmp_path / "conda-meta").mkdir()
    for name in ("used", "unused", "bare"):
        record = {"name": name, "version": "1", "build": "0", "license": "MIT"}
        record |= {"files": [f"{name}.h"], "extracted_package_dir": str(tmp_path / name)}
        (tmp_path / f"conda-meta/{name}.json").write_text(json.dumps(record))
        (tmp_path / name / "info/licenses").mkdir(parents=True)
        if name != "bare":
            (tmp_path / name / "info/licenses/COPYING").write_text(f"terms of {name}")
    return tmp_path


@pytest.fixture
def info(tmp_path):
    folder = tmp_path / "wheel/hvdrun-1.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text("License-File: LICENSE\n")
    return folder


def test_only_what_the_build_read_is_credited(toolchain, info):
    add_licences(info.parent, {toolchain / "used.h"}, toolchain)
    assert (info / "licenses/third-party/used/COPYING").read_text() == "terms of used"
    listed = (info / "METADATA").read_text().split()[1::2]
    assert listed == ["LICENSE", "third-party/INDEX", "third-party/used/COPYING"]


@pytest.mark.parametrize(
    ("header", "message"),
    [("bare.h", "no licence text for bare"), ("stray.h", "no licence is known for .*stray.h")],
)
def test_a_file_without_a_licence_is_named(header, message, toolchain, info):
    with pytest.raises(SystemExit, match=message):
        add_licences(info.parent, {toolchain / "used.h", toolchain / header}, toolchain)
