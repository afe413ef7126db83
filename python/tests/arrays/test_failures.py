"""Errors carry the rank, and no wait outlasts them or Ctrl-C."""

import os
import pickle
import signal
import threading
import time

import ccl_rs
import numpy as np
import pytest
from ranks import forked


def test_a_mismatch_names_both_values():
    def body(comm):
        with pytest.raises(ccl_rs.MismatchError, match="(?s)(?=.*1000)(?=.*1001)") as raised:
            comm.allreduce(np.ones(1000 + comm.rank))
        copy = pickle.loads(pickle.dumps(raised.value))
        assert copy.rank in (0, 1) and copy.kind == "mismatch"

    ccl_rs.local(2, body)


def test_the_survivors_of_a_dead_rank_name_it_and_go_on():
    def body(rank):
        comm = ccl_rs.init()
        if rank == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(ccl_rs.Error, match="rank 1") as raised:
            comm.allreduce(np.ones(1))
        assert (raised.value.rank, raised.value.kind) == (1, "rank_lost")
        shrunk = comm.shrink()
        with shrunk.communicator as smaller:
            smaller.allreduce(total := np.array([rank + 1]))
        assert (shrunk.survivors, shrunk.last_call, total[0]) == ([0, 2], 0, 4)

    forked(body, 3, [0, -signal.SIGKILL, 0])


def test_an_id_repairs_and_wrong_arguments_of_grow_are_refused():
    id = ccl_rs.unique_id()
    all_refused = threading.Barrier(3)

    def body(comm):
        for arguments in [("text", 4), (b"short", 4), (id, -1), (id, 1), (None, 4)]:
            with pytest.raises(ccl_rs.InvalidArgumentError):
                comm.grow(*arguments)
        all_refused.wait(60)
        if comm.rank == 1:
            with pytest.raises(ZeroDivisionError), comm:
                raise ZeroDivisionError
            comm = ccl_rs.Communicator.from_unique_id(id, 1, 3)
        else:
            repaired = comm.repair(id)
            assert repaired.survivors == [0, 2]
            comm = repaired.communicator
        with comm:
            comm.allreduce(total := np.array([comm.rank + 1]))
        return comm.is_newcomer, comm.newcomers, total[0]

    assert ccl_rs.local(3, body) == [(rank == 1, [1], 6) for rank in range(3)]


def test_a_timeout_names_the_late_rank():
    has_failed = threading.Event()

    def body(comm):
        if comm.rank == 1:
            return has_failed.wait(60)
        comm.set_timeout(0.2)
        with pytest.raises(ccl_rs.RankTimeoutError) as raised:
            comm.barrier()
        has_failed.set()
        return raised.value.rank

    assert ccl_rs.local(2, body) == [1, True]


@pytest.mark.parametrize("wait", ["call", "request", "receive"])
def test_ctrl_c_ends_a_wait_and_tells_the_others(wait):
    def body(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        comm = ccl_rs.init()
        if rank == 1:
            with pytest.raises(ccl_rs.AbortedError, match="rank 0 .* was interrupted"):
                while True:
                    comm.check()
                    time.sleep(0.01)
            return

        def interrupt(main=threading.get_ident()):  # noqa: B008
            # This thread can run only because the wait has released the GIL.
            time.sleep(1)
            signal.pthread_kill(main, signal.SIGINT)

        request = comm.start.barrier() if wait == "request" else None
        waits = {
            "call": comm.barrier,
            "request": lambda: request.wait(),
            "receive": lambda: comm.recv(bytearray(1)),
        }
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            waits[wait]()

    forked(body)


def test_ctrl_c_ends_the_wait_for_ranks_to_come():
    def body(_):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.5)
            ccl_rs.Communicator.from_unique_id(ccl_rs.unique_id(), 0, 2)

    forked(body, 1)


def test_a_signal_handler_that_returns_leaves_the_call_running():
    def body(rank):
        comm, ticks = ccl_rs.init(), []
        signal.signal(signal.SIGALRM, lambda *_: ticks.append(1))
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        time.sleep(0.3 * rank)
        comm.allreduce(total := np.ones(1))
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert total[0] == 2

    forked(body)


def test_what_an_operator_raises_fails_the_call_on_all_ranks():
    def broken(_left, _right):
        raise ZeroDivisionError("no luck")

    def body(comm):
        with pytest.raises(ccl_rs.Error, match="no luck"):
            comm.allreduce(np.ones(3), broken)

    ccl_rs.local(2, body)


def test_local_raises_the_cause_and_not_what_followed():
    with pytest.raises(ZeroDivisionError):
        ccl_rs.local(3, lambda comm: 1 / 0 if comm.rank == 2 else comm.barrier())


def test_a_closed_communicator_and_a_misspelt_setting_say_so():
    with ccl_rs.init() as comm:
        assert (comm.rank, comm.size) == (0, 1)
    with pytest.raises(ccl_rs.Error, match="closed"):
        comm.barrier()
    with pytest.raises(ccl_rs.Error, match="CCL_ALLREDUCE"):
        ccl_rs.init(settings={"CCL_ALREDUCE": "ring"})


def test_an_operator_that_calls_its_own_communicator_gets_an_error():
    def body(comm):
        def add(total, more):
            with pytest.raises(ccl_rs.Error, match="cannot call or wait on its own"):
                comm.barrier()
            return total + more

        comm.allreduce(values := np.ones(3), add)
        comm.start.allreduce(values, add).wait()
        assert list(values) == [4] * 3

    ccl_rs.local(2, body)
