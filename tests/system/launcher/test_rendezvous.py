import os
import sys
import textwrap
from pathlib import Path

from support import hvdrun, require


def run_workers(body, *options, launch=hvdrun):
    source = "from bare_worker import *\nimport sys, time\n" + textwrap.dedent(body)
    return launch(*options, sys.executable, "-Sc", source, cwd=Path(__file__).parent)


def test_each_init_is_a_new_generation_with_its_own_exchanges():
    body = """
        for generation in range(1, 301):
            agent = Connection().join()
            assert agent.generation == generation
            for step in range(2):
                expected = [f"{generation} {step} {rank}".encode() for rank in range(3)]
                assert agent.exchange(expected[RANK]) == expected
            agent.close()
        big = Connection().join().exchange(bytes([RANK]) * 3_000_000)
        assert big == [bytes([rank]) * 3_000_000 for rank in range(3)]
    """
    run_workers(body, "-np", 3).check()


def test_the_assignment_describes_the_job_across_hosts(hosts):
    body = """
        agent = Connection().join()
        assert len(set(agent.exchange(agent.secret))) == 1 and len(agent.secret) == 16
        print(agent.ranks, agent.host_names, agent.host_of_rank, agent.interfaces, agent.ports)
    """
    options = ["-H", "host1:2,host2:1", "--network-interfaces=10.77.0.0/16", "--port-range=70-90"]
    result = run_workers(body, *options, launch=hosts.hvdrun).check()
    common = "[b'host1', b'host2'] [0, 0, 1] [b'10.77.0.0/16'] (70, 90)"
    for rank, ranks in enumerate([[0, 0, 2, 0, 2], [1, 1, 2, 0, 1], [2, 0, 1, 1, 2]]):
        assert result.out(rank) == [f"{ranks} {common}"]


def test_a_rank_that_never_joins_is_named_to_those_who_wait():
    result = run_workers("if RANK != 1: Connection().join()", "-np", 3).check(1)
    assert "rank 1 on localhost exited with status 0, so the job cannot form" in result.err(0)[-1]
    assert "rank 1 on localhost left the job early" in result.messages[-1]


def test_a_rank_that_withdraws_from_an_exchange_is_named():
    body = """
        agent = Connection().join()
        if RANK == 0:
            try:
                agent.exchange(b"")
            except Aborted as error:
                print(error)
        agent.close()
        Connection().join()
    """
    assert run_workers(body, "-np", 2).check().out(0)[0].startswith("rank 1 on localhost left")


def test_a_finished_rank_does_not_disturb_the_others():
    body = """
        agent = Connection().join()
        if RANK == 1:
            agent.socket.settimeout(0.5)
            try:
                print(agent.socket.recv(100))
            except socket.timeout:
                print("nothing")
    """
    assert run_workers(body, "-np", 2).check().out(1) == ["nothing"]


def test_a_failure_aborts_every_rank_with_its_cause():
    body = """
        import signal
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        agent = Connection().join()
        sys.exit(7) if RANK == 2 else agent.receive()
    """
    result = run_workers(body, "-np", 3).check(7)
    for rank in (0, 1):
        assert result.err(rank)[-1].endswith("rank 2 on localhost exited with status 7")


def test_an_echo_that_exits_first_is_not_taken_for_the_cause():
    body = """
        agent = Connection().join()
        if RANK == 0:
            agent.send(PEER_LOST, 1, b"")
            os._exit(1)
        try:
            agent.receive()
        except Aborted:
            os._exit(9)
    """
    result = run_workers(body, "-np", 2).check(9)
    assert result.messages == ["hvdrun: error: rank 1 on localhost exited with status 9"]


def test_a_worker_that_says_it_is_stuck_is_killed():
    body = """
        agent = Connection().join()
        agent.send(ABORT, b"NCCL cannot abort")
        time.sleep(600)
    """
    assert "stuck: NCCL cannot abort" in run_workers(body, "-np", 1).check(137).messages[-1]


def test_a_library_of_another_version_is_told_so():
    result = run_workers("Connection().join(version=999)", "-np", 1).check(1)
    assert "speaks protocol version 999" in result.err(0)[-1]


def test_another_users_connection_is_closed():
    require(os.geteuid() == 0, "root, to become another user")
    body = """
        os.seteuid(65534)
        stranger = Connection()
        os.seteuid(0)
        assert stranger.socket.recv(100) == b""
        Connection().join()
    """
    run_workers(body, "-np", 1).check()
