"""A running `hvdrun ui`, and jobs for it to show."""

import json
import shutil
import urllib.parse

from support import ROOT, Launch
from support.web import get


class Ui(Launch):
    def __init__(self, *arguments):
        super().__init__(["hvdrun", "ui", "--json", *arguments])
        try:
            printed = json.loads(self.wait_for("Ctrl-C").stdout)
        except BaseException:
            self.__exit__()
            raise
        self.url, self.port, self.token = printed["url"], printed["port"], printed["token"]

    def get(self, path, **query):
        target = f"/api/{path}?{urllib.parse.urlencode(query)}"
        return get(self.port, target, Authorization=f"Bearer {self.token}")

    def ask(self, path, **query):
        response = self.get(path, **query)
        assert response.status == 200, response.text
        return json.loads(response.text)


def add_released_jobs(store):
    """Copies the jobs that the first release recorded, and returns their ids."""
    stored = ROOT / "tests/stored/v1/jobs"
    shutil.copytree(stored, store, dirs_exist_ok=True)
    return sorted(folder.name for folder in stored.iterdir())


def add_large_job(store, size=1024, slow=777, **fields):
    """Stores an ended job of that many ranks. In its second half hour, all wait for `slow`."""
    folder = store / "00001024"
    folder.mkdir(parents=True)
    record = json.loads(next((ROOT / "tests/stored/v1/jobs").glob("*/record.json")).read_text())
    start = record["started"]
    exited = {"state": "exited", "exit_code": 0, "signal": None}
    ranks = [{"rank": n, "host": f"gpu{n // 8:03}", "local_rank": n % 8} for n in range(size)]
    record |= {"id": folder.name, "name": "large", "state": "succeeded", "status": 0}
    record |= {"report": None, "ended": start + 3600, "ranks": [rank | exited for rank in ranks]}
    (folder / "record.json").write_text(json.dumps(record | fields))
    lines = [{"version": 1}]
    for minute in range(60):
        waiting = [0.125] * size if minute < 30 else [0 if n == slow else 0.5 for n in range(size)]
        times = {"from": start + 60 * minute, "to": start + 60 * (minute + 1)}
        lines.append(times | {"waiting": waiting, "cpu": [None, *[2] * (size - 1)]})
    text = "".join(json.dumps(line, separators=",:") + "\n" for line in lines)
    (folder / "series.jsonl").write_text(text)
    return start
