"""The node tests that the onnx package generates: none wrong, and few declined."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import tedsl
from tedsl.frontend.operators.table import OPERATORS

pytestmark = pytest.mark.slow

# Why a case may be declined.
REASONS = (
    "type STRING",
    "type FLOAT8E8M0",
    "not a tensor",
    "it is random",
    "runtimes disagree",
    "remainder of integers",
)


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        collected = collect_testcases(None)
    return [
        case
        for case in collected
        if "_expanded" not in case.name
        and len(case.model.graph.node) == 1
        and case.model.graph.node[0].op_type in OPERATORS
    ]


def by_name(described, values):
    arrays = (
        onnx.numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else each
        for each in values
    )
    return dict(zip((each.name for each in described), arrays, strict=True))


def check(case):
    model, graph = tedsl.compile_onnx(case.model), case.model.graph
    for inputs, outputs in case.data_sets:
        results = model.run(by_name(graph.input, inputs))
        for name, expected in by_name(graph.output, outputs).items():
            assert results[name].dtype == expected.dtype, case.name
            pair = (np.asarray(each).astype("float64") for each in (results[name], expected))
            np.testing.assert_allclose(*pair, case.rtol, case.atol, err_msg=case.name, strict=True)


def test_no_case_is_wrong_and_nine_in_ten_are_accepted(cases):
    assert {case.model.graph.node[0].op_type for case in cases} == set(OPERATORS)
    declined = {}
    for case in cases:
        try:
            check(case)
        except tedsl.ModelError as error:
            declined[case.name] = str(error)
    unexplained = {
        name: why for name, why in declined.items() if not any(reason in why for reason in REASONS)
    }
    assert unexplained == {}
    assert len(declined) <= len(cases) / 10
