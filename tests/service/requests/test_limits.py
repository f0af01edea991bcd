"""A request over a limit gets 413 with its name. A benchmark repeats this at the defaults."""

import sys
from dataclasses import replace

import numpy as np
import pytest

from service.settings import Settings, format_variable_name
from testing import overloads, workloads
from testing.servers import ServerProcess
from tmdiag.base.errors import LimitError
from tmdiag.base.limits import Limits
from tmdiag.data.request import Request
from tmdiag.evaluation.preparation import prepare_study

LOWERED_LIMITS = {
    "max_body_bytes": 4 * 2**20,
    "max_containers": 10_000,
    "max_rows": 5000,
    "max_bits": 1000,
    "max_cells": 1_000_000,
}


@pytest.fixture(scope="module")
def limited_http(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("limits"), **LOWERED_LIMITS) as server:
        if sys.platform == "linux":
            overloads.limit_memory(server, 2**30)
        yield server.http


@pytest.mark.parametrize("case", overloads.LOWERED_LIMIT_CASES)
@pytest.mark.integration
def test_request_over_a_limit_is_rejected_with_the_setting_name(limited_http, case):
    setting, build_arguments = overloads.LOWERED_LIMIT_CASES[case]
    response = limited_http.post("/v1/diagnose", **build_arguments(Settings(**LOWERED_LIMITS)))
    assert response.status_code == 413, response.text
    assert format_variable_name(setting) in response.json()["detail"]


@pytest.mark.parametrize("case", overloads.AMPLIFICATION_CASES)
@pytest.mark.integration
def test_small_request_with_high_cost_is_rejected(limited_http, case):
    path, arguments = overloads.AMPLIFICATION_CASES[case]()
    assert limited_http.post(path, **arguments).status_code == 413


@pytest.mark.integration
def test_request_at_the_limits_is_accepted(limited_http):
    for n_rows, n_bits in ((5000, 200), (1000, 1000)):
        body = workloads.make_request(
            n_rows, n_bits=n_bits, n_clauses=2, epochs=1, groups=["shape"]
        )
        assert limited_http.post("/v1/diagnose", json=body).status_code == 200


def test_inspection_work_is_limited():
    request = Request.from_fields(workloads.load_example("inspect"))
    with pytest.raises(LimitError, match="work"):
        prepare_study(request, retrains=False, limits=Limits({"work": 1e-4}))


def test_brackets_in_strings_do_not_count_as_nesting():
    limits = Limits({"nesting": 2})
    limits.check_json(rb'{"a": ["[[[\"[[[", "\\", "{{{"]}')
    with pytest.raises(LimitError):
        limits.check_json(rb'{"a": ["\\", []]}')


@pytest.mark.parametrize(
    "machine",
    [{}, {"kind": "weighted", "dim": [28, 28, 1], "patchDim": [10, 10], "coalesced": False}],
)
def test_default_limits_admit_fashion_mnist_with_2000_clauses_per_class(machine):
    limits, n_rows = Settings().limits, 70_000
    samples = {"bits": np.zeros((70, 784), np.uint8), "labels": np.arange(70) % 10}
    request = Request.from_fields({"samples": samples, "machine": machine | {"nClauses": 2000}})
    # A thousandth of the rows, against a thousandth of each limit that grows with them.
    scaled_limits = {
        name: limits.maximums[name] * 70 / n_rows for name in ("rows", "cells", "work")
    }
    prepare_study(request, limits=replace(limits, maximums=limits.maximums | scaled_limits))
    json_bytes = n_rows * 2 * 784 * len("0, ") + 10 * 2000 * 2 * 784 * len("-127, ")
    assert json_bytes < limits.maximums["bytes"]
