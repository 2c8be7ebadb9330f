"""A client of hvdrun's HTTP servers on loopback, which goes through no proxy."""

import http.client
import re
import shutil
import subprocess
from dataclasses import dataclass

from .prerequisites import require


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    text: str


def get(port, path, method="GET", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return Response(response.status, response.headers, response.read().decode())
    finally:
        connection.close()


def metrics_port(output):
    return int(re.search(r"serving metrics at \S*:(\d+)", output)[1])


def scrape(port):
    """The value of each series, by its name and labels as they are written."""
    response = get(port, "/metrics")
    assert response.status == 200, response.text
    samples = [line.rpartition(" ") for line in response.text.split("\n")[:-1] if line[0] != "#"]
    return {series: float(value) for series, _, value in samples}


def promtool(*arguments, **options):
    require(shutil.which("promtool"), "promtool, which scripts/test --all installs")
    command = ["promtool", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == 0, result.stdout + result.stderr
