"""The tests that torchft ships for its `ProcessGroupGloo` pass on `ccl_rs.torchft.ProcessGroupCCL`."""

import os
import sys
import unittest
from pathlib import Path

import pytest
from ranks import forked

sys.path += map(str, Path(os.environ["TEST_TORCHFT_DIR"]).glob("lib/python*/site-packages"))

from ccl_rs.torchft import ProcessGroupCCL  # noqa: E402
from torchft import process_group, process_group_test  # noqa: E402

EXPECTED_TO_RUN = {
    "ProcessGroupTest.test_gloo_apis_0_cpu": 1,
    "ProcessGroupTest.test_gloo_timeout": 1,
    "ProcessGroupTest.test_functional_collectives": 1,
    "NormalGlooMultiPgTest": 16,
}


@pytest.mark.parametrize("name", EXPECTED_TO_RUN)
def test_torchfts_own(name, monkeypatch):
    def body(_):
        tests = unittest.defaultTestLoader.loadTestsFromName(name, process_group_test)
        result = unittest.TextTestRunner().run(tests)
        assert result.wasSuccessful() and result.testsRun - len(result.skipped) == EXPECTED_TO_RUN[name]

    monkeypatch.setattr(process_group_test, "ProcessGroupGloo", ProcessGroupCCL)
    monkeypatch.delattr(process_group, "BaseProcessGroupGloo")
    forked(body, 1)
