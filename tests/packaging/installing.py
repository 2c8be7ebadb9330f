"""Building and installing as somebody without root, far from the checkout."""

import os
import shutil
import tempfile
from pathlib import Path

from support import ROOT, Launch

NOBODY = 65534

TRAINING = """
import numpy as np
import horovod.numpy as hvd

hvd.init()
# Each rank sees only one of the two features, so neither could learn both weights alone.
x = np.zeros((32, 2))
x[:, hvd.rank()] = np.linspace(-2, 2, 32)
y = x @ [3, -1]
weights = hvd.broadcast(np.random.normal(size=2), root_rank=0)
for _ in range(100):
    weights -= 0.5 * hvd.allreduce(x.T @ (x @ weights - y) / len(x))
print(*weights.round(3))
"""


def run(*command, status=0, **options):
    with Launch(command, **options) as launch:
        return launch.finish(timeout=3000).check(status)


class User:
    """Whoever runs the tests or, if that is root, `nobody`. `folder` is theirs until `close`."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="hvdrun-user-"))
        self.home = Path.home()
        self._become = []
        self._env = {
            # Every build then sees its sources by the same relative paths, and ccache serves it.
            "CCACHE_BASEDIR": tempfile.gettempdir(),
            "SKBUILD_BUILD_DIR": "build",
            "HVDRUN_STATE_DIR": self.folder / "records",
            "PATH": f"{self.folder}/bin:{os.defpath}",
        }
        (self.folder / "bin").mkdir()
        if micromamba := shutil.which("micromamba"):
            shutil.copy(micromamba, self.folder / "bin")
        if os.geteuid() == 0:
            # It lasts, for the sake of the compiler's cache and the downloads.
            self.home = Path("/var/cache/hvdrun-tests")
            self.home.mkdir(exist_ok=True)
            os.chown(self.home, NOBODY, NOBODY)
            self._become = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
            roots = ("XDG_", "CCACHE_DIR", "CONDA_", "MAMBA_")
            self._env |= {name: None for name in os.environ if name.startswith(roots)}
            self._env["HOME"] = self.home
        self._env["HVDRUN_CACHE"] = self.cache = self.home / ".cache/hvdrun"
        self.give(self.folder)

    def give(self, folder):
        if self._become:
            run("chown", "-hR", f"{NOBODY}:{NOBODY}", folder)

    def run(self, *command, env=None, **options):
        options = {"cwd": self.folder, "env": self._env | (env or {}), **options}
        return run(*self._become, *command, **options)

    def path(self, *first):
        """A PATH with these folders in front."""
        return ":".join(map(str, [*first, self._env["PATH"]]))

    def new_folder(self):
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        self.give(folder)
        return folder

    def copy_of_the_project(self):
        """The working tree as a repository of its own, so that changes count before a commit."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        git = ["git", f"--git-dir={folder}/.git", "-c", "user.name=test", "-c", "user.email=test"]
        run("git", "init", "-q", folder)
        run(*git, f"--work-tree={ROOT}", "add", "--all", cwd=ROOT)
        run(*git, f"--work-tree={ROOT}", "commit", "-qm", "copy", cwd=ROOT)
        run("git", "checkout", "-q", ".", cwd=folder)
        self.give(folder)
        return folder

    def install_and_train(self, source, python="/usr/bin/python3", inside=(), env=None):
        """Does so in a new environment, which it returns. `inside` starts every command."""
        venv = self.new_folder()
        pip = [*inside, venv / "bin/pip"]
        self.run(*inside, python, "-m", "venv", venv)
        self.run(*pip, "install", source, env=env)
        installed = self.run(*pip, "list", "--format=freeze").stdout.split()
        names = {line.split("==")[0] for line in installed} - {"pip", "setuptools"}
        assert names == {"hvdrun", "cloudpickle", "py-spy"}

        self.run(*pip, "install", "--no-compile", "numpy")
        for launcher in ("hvdrun", "horovodrun"):
            command = [*inside, launcher, "-np", 2, "python", "-c", TRAINING]
            result = self.run(*command, env={"PATH": self.path(venv / "bin")})
            assert result.out(0) == result.out(1) == ["3.0 -1.0"]
        return venv

    def close(self):
        shutil.rmtree(self.folder)
