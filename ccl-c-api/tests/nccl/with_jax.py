"""A rank of a JAX job with one device in each process."""

import os

import jax
import numpy as np

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ADDRESS = f"127.0.0.1:{os.environ['MASTER_PORT']}"
jax.distributed.initialize(ADDRESS, SIZE, RANK, local_device_ids=[0], coordinator_bind_address=ADDRESS)
assert jax.default_backend() == "gpu" and jax.device_count() == SIZE


def collectives(x):
    ring = [(rank, (rank + 1) % SIZE) for rank in range(SIZE)]
    return (
        jax.lax.psum(x, "ranks"),
        jax.lax.all_gather(x, "ranks"),
        jax.lax.psum_scatter(x, "ranks"),
        jax.lax.all_to_all(x, "ranks", 0, 0),
        jax.lax.ppermute(x, "ranks", ring),
    )


mapped = jax.pmap(collectives, axis_name="ranks")
for count in [3, 300_001]:
    for step in range(3):
        inputs = np.random.default_rng(step).integers(1000, size=(SIZE, SIZE, count)).astype(np.float32)
        expected = [inputs.sum(0), inputs, inputs.sum(0)[RANK], inputs[:, RANK], inputs[RANK - 1]]
        for found, right in zip(mapped(inputs[RANK][None]), expected, strict=True):
            np.testing.assert_array_equal(np.asarray(found.addressable_data(0)).reshape(right.shape), right)
jax.distributed.shutdown()
