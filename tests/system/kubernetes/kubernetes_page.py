"""The commands and manifests of docs/guides/kubernetes.md."""

import re

import yaml
from support import ROOT

PAGE = ROOT / "docs/guides/kubernetes.md"


def code_under(heading):
    section = re.split(rf"^#+ {heading}\n", PAGE.read_text(), flags=re.MULTILINE)[1]
    return re.search(r"^```\w+\n(.*?)^```", section, re.MULTILINE | re.DOTALL)[1]


def run_section(cluster, heading):
    """Runs the first commands under that heading, and returns their output."""
    folder = cluster.directory / "checkout"
    if not folder.exists():
        folder.mkdir()
        (folder / "deploy").symlink_to(ROOT / "deploy")
    return cluster.run(["sh", "-ec", code_under(heading)], cwd=folder, timeout=660).check().stdout


def manifest(name):
    """The objects in that file, by their kinds."""
    objects = yaml.safe_load_all((ROOT / "deploy/kubernetes" / name).read_text())
    return {each["kind"]: each for each in objects}


def container_of(workload):
    return workload["spec"]["template"]["spec"]["containers"][0]


def assert_learnt(output, ranks=r"\d+"):
    found = re.search(rf"held-out accuracy: ([\d.]+)% \(\d+ images, {ranks} ranks\)", output)
    assert found and float(found[1]) >= 96, output
