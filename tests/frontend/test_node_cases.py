"""The node tests that the onnx package generates: none wrong, and few declined."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import tedsl
from tedsl.frontend.onnx.operators.table import BY_DEFINITION, OPERATORS

pytestmark = pytest.mark.slow

# Why a case may be declined.
REASONS = (
    "operators that tedsl does not support",
    "type FLOAT8E8M0",
    "it is random",
    "runtimes disagree",
    "opset 8's Scan",
)

# Cases whose stored answer is not what their graph computes. ONNX's own reference implementation
# gives 0 for the first, as tedsl does. The second has NumPy's rounding error where the answer is 0.
MISSTATED = r"logsoftmax_small_log_probability.*_expanded|dft_inverse"
# ONNX's own test runner allows bfloat16 this much. The stored float16 answers were rounded after
# every node, which neither tedsl nor onnxruntime does.
LEAST_TOLERANCES = {"bfloat16": 2**-6, "float16": 2**-8}


def is_numeric(described):
    kind = described.type
    return kind.HasField("tensor_type") and kind.tensor_type.elem_type != onnx.TensorProto.STRING


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        collected = collect_testcases(None)
    graphs = ((case, case.model.graph) for case in collected)
    return [case for case, graph in graphs if all(map(is_numeric, [*graph.input, *graph.output]))]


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
            if "bernoulli" in case.name:
                # The stored answer is one draw from NumPy's generator.
                assert results[name].shape == expected.shape and {*results[name].flat} <= {0, 1}
                continue
            pair = (np.asarray(each).astype("float64") for each in (results[name], expected))
            rtol = max(case.rtol, LEAST_TOLERANCES.get(expected.dtype.name, 0))
            atol = 1e-4 if re.search(MISSTATED, case.name) else case.atol
            np.testing.assert_allclose(*pair, rtol, atol, err_msg=case.name, strict=True)


def test_no_case_is_wrong_and_nine_in_ten_are_accepted(cases):
    assert len([name for name in (*OPERATORS, *BY_DEFINITION) if "." not in name]) >= 160
    declined, wrong = {}, {}
    for case in cases:
        try:
            check(case)
        except tedsl.ModelError as error:
            declined[case.name] = str(error)
        except (AssertionError, tedsl.TedslError) as error:
            wrong[case.name] = str(error)
    assert wrong == {}
    unexplained = {
        name: why for name, why in declined.items() if not any(reason in why for reason in REASONS)
    }
    assert unexplained == {}
    assert len(declined) <= len(cases) / 10
