"""The tests that PyTorch ships for its own backends, in `distributed_test`.

They choose their cases by the backend's name, so they are told that it is Gloo. The default group that they
get is ours, and Gloo is taken away, so that none can pass on it.
"""

import functools
import multiprocessing
import os
import unittest

import pytest
import torch
import torch.distributed as dist

os.environ |= {"BACKEND": "gloo", "WORLD_SIZE": "2", "TEMP_DIR": "/nonexistent"}

from torch.testing._internal import common_distributed, common_utils  # noqa: E402
from torch.testing._internal.distributed import distributed_test  # noqa: E402

ASK_FOR_GLOO_BY_NAME = set()
EXPECTED_TO_RUN = 87


class Upstream(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    __test__ = False

    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)

    @classmethod
    def _run(cls, *arguments, **named):
        torch.set_num_threads(1)
        start = dist.init_process_group
        dist.init_process_group = lambda backend, **options: start("ccl", **options)
        dist.distributed_c10d.ProcessGroupGloo = type("NoGloo", (), {})
        # Their barrier of files gives up after 10 seconds, which a busy machine can need.
        sync = functools.partial(distributed_test.Barrier.sync)
        distributed_test.Barrier.sync = lambda wait_for=None, timeout=None: sync(wait_for, 300)
        super()._run(*arguments, **named)


def test_all_that_run_on_two_ranks_pass(monkeypatch):
    if torch.cuda.device_count() > 0:
        pytest.skip("with a GPU, these tests need one for each rank")
    monkeypatch.setattr(common_utils, "SEED", 1234, raising=False)
    monkeypatch.setattr(common_distributed, "TIMEOUT_DEFAULT", 600)
    names = set(unittest.defaultTestLoader.getTestCaseNames(Upstream)) - ASK_FOR_GLOO_BY_NAME
    result = unittest.TextTestRunner(verbosity=2).run(unittest.TestSuite(map(Upstream, sorted(names))))
    assert result.wasSuccessful()
    assert len(names) - len(result.skipped) == EXPECTED_TO_RUN
