"""Runs a command on a terminal of its own."""

import contextlib
import os
import pty
import select

from support import Launch, wait_until


class Terminal:
    def __init__(self, fd, launch):
        self.fd, self.launch = fd, launch
        self.screen = b""

    def type(self, text):
        os.write(self.fd, text)

    def wait_for(self, text, count=1):
        def shows():
            if select.select([self.fd], [], [], 0)[0]:
                self.screen += os.read(self.fd, 4096)
            return self.screen.count(text) >= count

        wait_until(shows, lambda: f"{text} in {self.screen}")

    def finish(self):
        """Reads the rest, and returns the command's exit status."""

        def has_ended():
            status = self.launch.process.poll()
            while select.select([self.fd], [], [], 0)[0]:
                self.screen += os.read(self.fd, 4096)
            return status is not None

        wait_until(has_ended, lambda: f"the end after {self.screen}")
        return self.launch.process.returncode


@contextlib.contextmanager
def on_terminal(*command, **variables):
    ours, theirs = pty.openpty()
    env = {"TERM": "xterm", "NO_COLOR": None, **variables}
    try:
        streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
        with Launch(["setsid", "-c", *command], env, **streams) as launch:
            yield Terminal(ours, launch)
    finally:
        os.close(ours)
        os.close(theirs)
