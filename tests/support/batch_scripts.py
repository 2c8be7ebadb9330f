"""The batch scripts of the docs, and the example that they train."""

import re
import shutil

from . import ROOT


def documented_script(page, heading):
    """The first block of shell lines below that heading."""
    text = (ROOT / "docs/guides" / page).read_text()
    return re.search(rf"(?ms)^#+ {re.escape(heading)}$.*?^```sh\n(.*?)^```", text)[1]


def prepare_example(folder, page, heading):
    """Writes job.sh, and the train.py that it runs."""
    (folder / "job.sh").write_text(documented_script(page, heading))
    shutil.copy(ROOT / "examples/pytorch/train.py", folder)


def assert_trained(output, ranks):
    found = re.findall(r"held-out accuracy: ([\d.]+)% \(\d+ images, (\d+) ranks\)", output)
    assert len(found) == 1 and float(found[0][0]) >= 96 and int(found[0][1]) == ranks, output
