"""Windows."""

import gc

import ccl_rs
import numpy as np
import pytest


def test_puts_gets_and_views_reach_the_other_ranks():
    def body(comm):
        with comm.window(8 * comm.size) as window:
            assert (len(window), window.peers) == (24, [0, 1, 2])
            for peer in window.peers:
                window.put(np.array([10 * comm.rank + peer]), peer, 8 * comm.rank)
                window.signal(peer)
            for peer in window.peers:
                window.wait(peer)
            assert list(np.frombuffer(window.part(), int)) == [10 * it + comm.rank for it in range(3)]
            comm.barrier()
            window.get(got := np.empty(2, int), 1, 8)
            assert list(got) == [11, 21] == list(np.frombuffer(window.part(1), int)[1:])
            assert not window.test(0)
            comm.barrier()

    ccl_rs.local(3, body)


def test_an_array_keeps_a_closed_window_mapped():
    def body(comm):
        window = comm.window(1 << 20)
        array = np.frombuffer(window.part(), np.float32)
        window.close()
        with pytest.raises(ccl_rs.Error, match="the window is closed"):
            window.signal(0)
        del window
        gc.collect()
        array += 1
        comm.allreduce(array)
        return array

    assert all((array == 2).all() for array in ccl_rs.local(2, body))


def test_bad_arguments_and_mismatches():
    def body(comm):
        window = comm.window(4)
        for words, call in {
            "do not fit": lambda: window.put(b"abcde", 0),
            "read-only": lambda: window.get(b"ab", 0),
            "offset is -1": lambda: window.put(b"a", 0, -1),
            "peer is 2": lambda: window.part(2),
            "len is -1": lambda: comm.window(-1),
            "len is 1.5": lambda: comm.window(1.5),
        }.items():
            with pytest.raises(ccl_rs.InvalidArgumentError, match=words):
                call()
        with pytest.raises(ccl_rs.MismatchError, match="8 u8 on rank 0 but 9 u8 on rank 1"):
            comm.window(8 + comm.rank)

    ccl_rs.local(2, body)
