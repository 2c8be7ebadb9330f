"""--sync, to test hosts on which an empty file system hides the launcher's project."""

import contextlib
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import hvdrun, require, wait_until
from support.agents import Agent, Authority

OWN = ".hvdrun-sync"
GIT = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org"]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def tree(folder):
    """The text of each file and the target of each link, apart from the ledger's directory."""
    found = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != OWN]
        for path in (Path(parent, name) for name in folders + files):
            if path.is_symlink() or path.is_file():
                value = path.readlink() if path.is_symlink() else path.read_text()
                found[str(path.relative_to(folder))] = value
    return found


class Site:
    """host1 and host2 have a disk each in place of `area`, and host3 shares the launcher's."""

    def __init__(self, hosts, folder):
        self.hosts, self.area = hosts, folder / "area"
        self.project = self.area / "project"
        write(self.project, {"run.sh": "echo first"})
        self.disks = {name: folder / name for name in ("host1", "host2")}
        for name, disk in self.disks.items():
            disk.mkdir()
            hosts.shell(f"mount -n --bind {disk} {self.area}", on=name)

    def copy(self, name="host1"):
        return self.disks[name] / "project"

    def start(self, *arguments, **options):
        return self.hosts.start_hvdrun("--sync", *arguments, cwd=self.project, **options)

    def run(self, *arguments, hosts="host1", **options):
        with self.start("-H", hosts, *(arguments or ["sh", "run.sh"]), **options) as job:
            return job.finish()


@pytest.fixture
def site(hosts, tmp_path):
    made = Site(hosts, tmp_path)
    yield made
    for name in made.disks:
        hosts.shell(f"umount -n --lazy {made.area}", on=name)


@pytest.mark.parametrize("is_repository", [False, True])
def test_what_git_does_not_ignore_is_copied(site, is_repository):
    odd = ["-rf", "a b", "new\nline", "back\\nslash", "*", "$(touch x)", "\udcff", "é" * 120]
    kept = {
        ".gitignore": "*.log\n!keep.log\n/data/\n.env\n",
        "keep.log": "",
        "sub/.gitignore": "secret\n!wanted.log\n",
        "sub/wanted.log": "",
        "sub/data/file": "",
        "secret": "",
        "nested/.gitignore": "build\n",
        "nested/code": "",
        "private/key": "",
        "/".join(["deep" * 20] * 5): "",
        **dict.fromkeys(odd, "odd"),
    }
    ignored = ["a.log", "data/set", ".env", "sub/secret", "sub/b.log", "nested/build"]
    write(site.project, kept | dict.fromkeys(ignored, ""))
    links = {"link": Path("data"), "outside": Path("/etc"), "dangling": Path("../nowhere")}
    for name, target in links.items():
        (site.project / name).symlink_to(target)
    os.mkfifo(site.project / "fifo")
    (site.project / "run.sh").chmod(0o4755)
    (site.project / "private").chmod(0o700)
    subprocess.run(["git", "init", "-q", site.project / "nested"], check=True)
    if is_repository:
        write(site.project, {"deleted": ""})
        for words in (["init", "-q"], ["add", "deleted", "sub"], ["commit", "-qm."]):
            subprocess.run([*GIT, *words], cwd=site.project, check=True)
        (site.project / "deleted").unlink()
    before = sorted(os.listdir(site.project))

    result = site.run("--verbose", "sh", "run.sh", hosts="host1,host2,host3").check()
    assert [result.out(rank) for rank in range(3)] == [["first"]] * 3
    expected = kept | links | {"run.sh": "echo first"}
    assert tree(site.copy("host1")) == tree(site.copy("host2")) == expected
    assert f"copied {len(expected)} files" in result.stderr and "warning" not in result.stderr
    assert "host3 shares the directory" in result.stderr
    assert sorted(os.listdir(site.project)) == before
    assert os.listdir(site.disks["host1"]) == ["project"]
    assert sorted(os.listdir(site.copy() / OWN)) == [".gitignore", "ledger"]
    modes = [(site.copy() / name).stat().st_mode & 0o7777 for name in ("run.sh", "private")]
    assert modes == [0o755, 0o700]


def test_the_rules_of_an_outer_repository_apply_unless_they_ignore_the_directory(site):
    subprocess.run(["git", "init", "-q", site.area], check=True)
    write(site.area, {".gitignore": "*.ckpt", "project/a.ckpt": "", "beside": ""})
    site.run().check()
    assert set(tree(site.disks["host1"])) == {"project/run.sh"}
    for rule in ("*", "/*", "project/"):
        write(site.area, {".gitignore": f"{rule}\n*.ckpt", "project/run.sh": f"echo '{rule}'"})
        assert site.run().check().out(0) == [rule]
        assert set(tree(site.disks["host1"])) == {"project/run.sh"}


def test_credentials_are_never_copied(site):
    shutil.copy(Authority(site.project / "pki").user(), site.project / "mine")
    write(site.project, {"notes": "hvdrun-credentials 1 is their first line"})
    assert "does not copy credentials: 'mine'" in site.run().check().stderr
    assert set(tree(site.copy())) == {"run.sh", "notes"}


def test_a_copy_becomes_private_with_its_file(site):
    write(site.project, {"token": "", "shared": ""})
    write(site.copy(), {"shared": ""})
    site.run().check()
    for name in ("token", "shared"):
        (site.copy() / name).chmod(0o644)
        (site.project / name).chmod(0o600)
    site.run().check()
    modes = [(site.copy() / name).stat().st_mode & 0o777 for name in ("token", "shared")]
    assert modes == [0o600, 0o644]


def test_a_file_that_vanishes_meanwhile_costs_only_a_warning(site, tmp_path):
    swap, tar = site.project / "swap", tmp_path / "bin/tar"
    write(site.project, {"swap": ""})
    write(tar.parent, {"tar": f'#!/bin/sh\nrm -f {swap}\nexec {shutil.which("tar")} "$@"'})
    tar.chmod(0o755)
    result = site.run(env={"PATH": f"{tar.parent}:{os.environ['PATH']}"}).check()
    assert "'swap' changed while --sync was copying" in result.stderr
    assert set(tree(site.copy())) == {"run.sh"}


def test_only_its_own_copies_are_replaced_and_nothing_is_deleted(site):
    write(site.project, {"old": "old", "notes": "launcher's"})
    write(site.copy(), {"notes": "host's", "results": "host's"})
    refusal = site.run().check(125).stderr
    assert "host1: --sync would overwrite" in refusal and "'notes'" in refusal
    assert sorted(os.listdir(site.copy())) == ["notes", "results"]

    write(site.project, {".gitignore": "notes"})
    site.run().check()
    assert "copied" not in site.run().check().stderr
    (site.project / "old").unlink()
    write(site.project, {"run.sh": "echo other"})
    result = site.run().check()
    assert result.out(0) == ["other"] and "copied 1 file (10 B) to host1" in result.stderr

    write(site.copy(), {"run.sh": "echo edited there"})
    assert "'run.sh'" in site.run().check(125).stderr
    assert tree(site.copy()) == {
        ".gitignore": "notes",
        "notes": "host's",
        "old": "old",
        "results": "host's",
        "run.sh": "echo edited there",
    }


def test_nothing_is_written_through_a_hosts_links(site, tmp_path):
    elsewhere = tmp_path / "elsewhere"
    write(elsewhere, {"target": "untouched"})
    write(site.project, {"folder/new": "", "file": "", "dangling": "", "was_file/new": ""})
    write(site.copy(), {"was_file": ""})
    for name, target in ("folder", ""), ("file", "target"), ("dangling", "absent"):
        (site.copy() / name).symlink_to(elsewhere / target)
    refusal = site.run().check(125).stderr
    assert "'dangling', 'file', 'folder' (a symbolic link), 'was_file' (no directory)" in refusal
    shutil.rmtree(site.copy())
    site.copy().mkdir()
    (site.copy() / OWN).symlink_to(elsewhere)
    assert f"{OWN} is not a directory" in site.run().check(125).stderr
    assert tree(elsewhere) == {"target": "untouched"} and os.listdir(elsewhere) == ["target"]


def test_what_cannot_be_copied_is_refused(tmp_path):
    def refusal(*options, **keywords):
        return hvdrun("--sync", *options, "true", **keywords).check(2).stderr

    assert "your home directory" in refusal("-np", 1, cwd=tmp_path, env={"HOME": tmp_path})
    assert "has no directory" in refusal("-np", 1, "--workdir", tmp_path / "absent")
    assert "one on each node" in refusal("--nnodes", 2, "--node-rank", 0, cwd=tmp_path)


def test_standing_agents_get_a_copy_after_their_queue(site, tmp_path):
    authority = Authority(tmp_path / "credentials")
    with Agent(authority, hosts=site.hosts, on="host1"):
        options = ["--credentials", authority.user(), "--queue"]
        site.hosts.hvdrun("check", "--sync", *options, "-H", "host1", cwd=site.project)
        assert not site.copy().exists()
        assert site.run(*options, "sh", "run.sh").check().out(0) == ["first"]


@pytest.mark.slow
def test_a_restart_keeps_the_jobs_output_and_copies_to_a_spare_host(site):
    script = """cat state; echo changed > state
        case $HVDRUN_ATTEMPT in 1) exit 1;; 2) kill -9 $(ps -o ppid= -p $PPID); sleep 60;; esac"""
    write(site.project, {"state": "initial\n", "run.sh": script})
    # The stand-in for ssh finds host1 gone once that has had its agent.
    ssh = f'[ "$0" != host1 ] || mkdir {site.area}/used || exit 1; exec ssh "$0" "$@"'
    options = ["-np", 1, "--restarts", 2, "--orphan-timeout=0", f"--remote-command=sh -c '{ssh}'"]
    result = site.run(*options, "sh", "run.sh", hosts="host1:1,host2:1").check()
    assert result.out(0) == ["initial", "changed", "initial"]
    assert "keeps what has changed there since the job began: 'state'" in result.stderr
    assert "to host2" in result.stderr


@pytest.mark.slow
def test_a_host_that_an_elastic_job_adds_gets_a_copy(site, tmp_path):
    script = """if True:
        import time, horovod.numpy as hvd
        from horovod.common.elastic import ObjectState, run_fn
        hvd.init()
        def train(state):
            print("size", hvd.size(), flush=True)
            while hvd.size() < 2:
                time.sleep(0.05)
                state.commit()
        run_fn(train)(ObjectState(step=0))"""
    write(site.project, {"train.py": script})
    listed = tmp_path / "listed"
    listed.write_text("host1:1\n")
    options = ["--min-np", 1, "--host-discovery-script", f"cat {listed}"]
    with site.start(*options, sys.executable, "train.py") as job:
        job.wait_for("size 1")
        with listed.open("a") as file:
            file.write("host2:1\n")
        assert job.finish().check().stdout.count("size 2") == 2


@pytest.mark.slow
def test_hosts_that_share_a_disk_with_each_other_copy_at_once(site):
    site.hosts.shell(f"mount -n --bind {site.disks['host1']} {site.area}", on="host4")
    try:
        for version in "ab":
            write(site.project, {f"{n % 20}/{n}": version * n for n in range(2000)})
            assert "warning" not in site.run(hosts="host1,host4").check().stderr
            assert tree(site.copy()) == tree(site.project)
    finally:
        site.hosts.shell(f"umount -n --lazy {site.area}", on="host4")


@pytest.mark.slow
def test_other_file_systems_and_a_full_or_read_only_one(site):
    write(site.project, {"mounted/file": "there", "run.sh": "cat mounted/file"})
    (site.copy() / "mounted").mkdir(parents=True)
    site.hosts.shell(f"mount -n -t tmpfs none {site.project}/mounted", on="host1")
    assert site.run().check().out(0) == ["there"]

    site.copy("host2").mkdir()
    site.hosts.shell(f"mount -n -t tmpfs -o size=1m none {site.project}", on="host2")
    (site.project / "large").write_bytes(bytes(20 << 20))
    assert "host2: --sync: tar exited" in site.run(hosts="host2").check(125).stderr
    left = site.hosts.shell(f"cd {site.project}; find . -type f", on="host2")
    assert left == f"./{OWN}/.gitignore\n"
    site.hosts.shell(f"mount -n -o remount,ro {site.project}", on="host2")
    assert "Read-only file system" in site.run(hosts="host2").check(125).stderr


@pytest.mark.slow
def test_busybox_can_unpack_and_a_missing_tool_is_named(site, tmp_path):
    require(shutil.which("busybox"), "busybox")
    (tmp_path / "bin").mkdir()
    for name in ("sh", "ssh", "hvdrun", "nsenter", "env"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    assert "this machine has no git" in site.run(env={"PATH": tmp_path / "bin"}).check(125).stderr
    options = [f"--remote-command=ssh {{host}} env PATH={tmp_path}/bin", "sh", "run.sh"]
    assert "tar is not installed there" in site.run(*options).check(125).stderr
    (tmp_path / "bin/tar").symlink_to(shutil.which("busybox"))
    write(site.project, {"long" * 50: "name"})
    site.run(*options).check()
    assert tree(site.copy()) == tree(site.project)


@pytest.mark.slow
def test_a_terminal_shows_a_bar_and_a_stopped_copy_leaves_nothing(make_hosts, tmp_path):
    def has_advanced():
        with contextlib.suppress(BlockingIOError):
            shown.extend(os.read(terminal, 4096))
        return b"\rhvdrun: copying to 1 host [###" in shown

    site, shown = Site(make_hosts(2), tmp_path), bytearray()
    site.hosts.shell("tc qdisc add dev port1 root tbf rate 8mbit burst 64kb latency 1s")
    (site.project / "large").write_bytes(os.urandom(30 << 20))
    terminal, other_end = pty.openpty()
    os.set_blocking(terminal, False)
    with site.start("-H", "host1", "true", stderr=other_end, env={"TERM": "xterm"}) as job:
        wait_until(has_advanced, lambda: f"the bar, in {shown}")
        job.process.terminate()
        job.finish().check(143)
    os.close(terminal)
    os.close(other_end)
    assert b"% of 30 MiB" in shown
    wait_until(lambda: os.listdir(site.copy() / OWN) == [".gitignore"], "the host to clean up")
    assert os.listdir(site.copy()) == [OWN]
