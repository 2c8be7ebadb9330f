import contextlib
import signal

import pytest
from support import Hosts, require, why_no_hosts

pytest_plugins = ["support.ranks"]


@pytest.fixture(scope="session", autouse=True)
def records_of_jobs(tmp_path_factory):
    """Keeps the records of the tests' jobs out of the home directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HVDRUN_STATE_DIR", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session", autouse=True)
def default_signals():
    """Jobs inherit ignored signals, as after `nohup pytest &`, but they inherit no handlers."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session")
def hosts():
    """Four test hosts (support/hosts.py) that all tests share, so leave them as they are."""
    missing = why_no_hosts()
    require(not missing, missing)
    with Hosts(4) as made:
        yield made


@pytest.fixture
def make_hosts():
    """`make_hosts(3, decoys=True)` gives test hosts of this test's own, to cut or to change."""
    missing = why_no_hosts()
    require(not missing, missing)
    with contextlib.ExitStack() as stack:
        yield lambda count, **options: stack.enter_context(Hosts(count, **options))
