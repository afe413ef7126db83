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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_parameters_and_other_tensors_that_need_gradients_are_arrays(dtype):
    def body(comm):
        weight = torch.nn.Parameter(torch.full((2, 3), comm.rank + 1, dtype=dtype))
        loss, total = weight.sum(), torch.zeros((), dtype=dtype, requires_grad=True)
        comm.allreduce(loss, out=total)
        comm.start.broadcast(weight, 1).wait()
        assert total == 18 and weight.tolist() == [[2] * 3] * 2 and weight.requires_grad and weight.is_leaf

    forked(lambda _: ccl_rs.local(2, body))


UNUSABLE = {
    "sparse": lambda: torch.eye(2).to_sparse(),
    "meta": lambda: torch.ones(2, device="meta"),
    "conjugated": lambda: torch.ones(2, dtype=torch.complex64).conj(),
    "negated": lambda: torch.ones(1, dtype=torch.complex64).conj().imag,
    "uninitialised": torch.nn.UninitializedParameter,
}


@pytest.mark.parametrize("kind", UNUSABLE)
def test_a_tensor_without_plain_memory_is_refused_like_any_bad_argument(kind):
    def body(comm):
        with pytest.raises(ccl_rs.InvalidArgumentError):
            comm.allreduce(UNUSABLE[kind]())
        comm.barrier()

    forked(lambda _: ccl_rs.local(2, body))
