"""PyTorch's tensors as the arrays of a communicator's own calls."""

import ccl_rs
import pytest
import torch
from ranks import forked

# So large that freeing it unmaps it.
COUNT = 10 << 20

REPLACE = {
    "data": lambda tensor: setattr(tensor, "data", torch.zeros(1)),
    "set_": lambda tensor: tensor.set_(torch.zeros(1)),
}


@pytest.mark.parametrize("how", REPLACE)
def test_a_request_keeps_the_memory_of_a_tensor_that_is_given_other_memory(how):
    def body(comm):
        tensor = torch.ones(COUNT)
        if comm.rank == 0:
            request = comm.start.allreduce(tensor)
            REPLACE[how](tensor)
            comm.send(torch.ones(1), 1)
            request.wait()
            assert tensor.tolist() == [0]
        else:
            comm.recv(torch.ones(1), 0)
            comm.allreduce(tensor)
            assert bool((tensor == 2).all())

    forked(lambda _: ccl_rs.local(2, body))
