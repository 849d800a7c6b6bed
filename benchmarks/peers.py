"""What the jobs' sides share: building with tedsl, running a peer, and the hardware's limit."""

import timeit
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

Run = Callable[[], Any]


def with_tedsl(threads: int, inputs: Mapping[Any, np.ndarray], output: Any) -> Run:
    """The default schedule, called as users call it, with an output array to fill."""
    import tedsl

    kernel = tedsl.build(tedsl.ops.schedule(output), [*inputs, output])
    tedsl.set_num_threads(threads)
    arrays = list(inputs.values())
    result = kernel(*arrays)

    def run() -> np.ndarray:
        kernel(*arrays, result)
        return result

    return run


def fma_limit(threads: int, multiply_adds: int) -> Run:
    """As many multiply-adds, in twelve independent vectors that never leave their registers."""
    import tedsl
    from tedsl import te

    tedsl.set_num_threads(threads)
    lanes = tedsl.Target("llvm").lanes(32)
    chunks = 16 * threads
    steps = te.reduce_axis((0, multiply_adds // (chunks * 12 * lanes * 4)), "step")
    repeat = te.reduce_axis((0, 4), "repeat")
    x, start = te.placeholder((lanes,), name="x"), te.placeholder((12, lanes), name="start")
    sums = te.compute(
        (chunks, 12, lanes), lambda c, i, j: te.sum(x[j] * x[j], [steps, repeat], init=start[i, j])
    )
    s = te.create_schedule(sums.op)
    local = s.cache_write(sums, "local")
    s[sums].parallel(sums.op.axis[0])
    s[sums].unroll(sums.op.axis[1])
    s[sums].vectorize(sums.op.axis[2])
    s[local].compute_at(s[sums], sums.op.axis[0])
    _, i, j = s[local].op.axis
    s[local].reorder(steps, repeat, i, j)
    s[local].unroll(repeat)
    s[local].unroll(i)
    s[local].vectorize(j)
    kernel = tedsl.build(s, [x, start, sums])
    arrays = [np.full(each.shape, 1e-3, "float32") for each in (x, start, sums)]
    return lambda: kernel(*arrays)


def onnx_model(
    node: Any, inputs: Mapping[str, np.ndarray], constants: Mapping[str, Any], dtype: Any
) -> bytes:
    from onnx import helper, numpy_helper

    def value(name: str, element: Any, shape: Sequence[int] | None) -> Any:
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(element)), shape
        )

    graph = helper.make_graph(
        [node],
        "job",
        [value(name, array.dtype, array.shape) for name, array in inputs.items()],
        [value(node.output[0], dtype, None)],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid(*each) for each in {node.domain: 1, "": 17}.items()]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    return model.SerializeToString()


def with_onnxruntime(threads: int, model: bytes | str, inputs: Mapping[str, np.ndarray]) -> Run:
    """Fully optimised, with inputs and output bound beforehand so that nothing is allocated."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    result, *others = session.run(None, dict(inputs))
    if others:
        return lambda: session.run(None, dict(inputs))[0]
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    binding.bind_ortvalue_output(
        session.get_outputs()[0].name, onnxruntime.OrtValue.ortvalue_from_numpy(result)
    )

    def run() -> np.ndarray:
        session.run_with_iobinding(binding)
        return result

    return run


def with_openvino(
    threads: int, model: bytes | str, inputs: Mapping[str, np.ndarray], precision: str = "f32"
) -> Run:
    """For latency, with the inputs' shapes fixed and their values set beforehand."""
    import openvino

    core = openvino.Core()
    graph = core.read_model(model)
    graph.reshape({name: list(array.shape) for name, array in inputs.items()})
    options = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY"}
    options |= {"INFERENCE_NUM_THREADS": str(threads)}
    request = core.compile_model(graph, "CPU", options).create_infer_request()
    for name, array in inputs.items():
        request.set_tensor(name, openvino.Tensor(array))
    return lambda: request.infer(share_outputs=True)[0]


def with_pytorch(threads: int, module: Any, array: np.ndarray) -> Run:
    """The faster of eager mode and a frozen graph, whose weights are packed beforehand."""
    import warnings

    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    x = torch.from_numpy(array)
    with warnings.catch_warnings(action="ignore"):
        frozen = torch.jit.optimize_for_inference(torch.jit.trace(module.eval(), x))
    runs = [lambda form=form: form(x) for form in (module, frozen)]
    return min(runs, key=lambda run: min(timeit.repeat(run, number=1, repeat=8)))
