import json
from pathlib import Path

import numpy as np
import pytest

import tedsl
from tedsl import ops, te
from tedsl.records.knobs import knobs_for
from tedsl.target.host import host

# Written by autotune in the first format. Every later version must read it.
SAMPLE = Path(__file__).with_name("format_1.jsonl")
LINES = [json.loads(each) for each in SAMPLE.read_text().splitlines()]
WORKLOAD, TARGET = LINES[0]["operators"]["conv2d"], tedsl.Target(LINES[0]["target"])


def chosen(path, workload=WORKLOAD, target=TARGET, constant_weights=None):
    with tedsl.use_records(path):
        knobs = knobs_for(workload, target, constant_weights)
        algorithm = knobs.choice("algorithm", ["direct", "spatial_pack", "winograd"])
        return algorithm, knobs.choice("tile", [(1, 8), (6, 16)])


def written(tmp_path, lines):
    (path := tmp_path / "records.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return path


def test_the_fastest_record_answers_for_its_own_workload_only():
    assert chosen(SAMPLE) == ("winograd", (6, 16))
    with pytest.warns(UserWarning, match="no record in"):
        assert chosen(SAMPLE, workload=WORKLOAD.replace("14", "15")) == ("direct", (1, 8))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cpu", ["znver3", "x86-64-v3", "alderlake", "haswell -num-cores=2"])
def test_records_fit_any_cpu_with_the_same_vector_instructions(cpu):
    assert chosen(SAMPLE, target=tedsl.Target(f"llvm -mtriple=x86_64 -mcpu={cpu}"))[0] == "winograd"


@pytest.mark.parametrize("machine", ["aarch64", "x86_64", "x86_64 -mcpu=x86-64-v4"])
def test_records_for_other_vector_instructions_are_declined_aloud(machine):
    with pytest.warns(UserWarning, match=r"do not fit conv2d.*tuned for .*znver3"):
        assert chosen(SAMPLE, target=tedsl.Target(f"llvm -mtriple={machine}"))[0] == "direct"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (0, "keep 5 of w by 16 of c"),
        (2, "keep 7 of w by 8 of c"),
        (3, "keep 6 of t by 16 of c"),
        (4, "keep 10 of w by 8 of c"),
        (5, "data_vec"),
    ],
)
def test_the_choices_in_a_released_record_still_shape_the_schedule(tmp_path, line, reason):
    with tedsl.use_records(written(tmp_path, [LINES[line]])), TARGET:
        x, weight = te.placeholder((1, 16, 14, 14)), te.constant(np.ones((16, 16, 3, 3), "float32"))
        y = ops.conv2d(x, weight, padding=1)
    assert reason in ops.schedule(y).script()


def test_records_for_constant_weights_fit_only_those(tmp_path):
    path = written(tmp_path, [each | {"constant_weights": {"conv2d": True}} for each in LINES])
    assert chosen(path, constant_weights=True)[0] == "winograd"
    with pytest.warns(UserWarning, match="weights that were constant"):
        assert chosen(path, constant_weights=False)[0] == "direct"


def test_a_recorded_value_that_is_no_longer_an_option_gives_the_default():
    with pytest.warns(UserWarning, match="does not offer"), tedsl.use_records(SAMPLE):
        assert knobs_for(WORKLOAD, TARGET).choice("tile", [(2, 8), (3, 8)]) == (2, 8)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + "".join(text.splitlines(keepends=True)[3:]),
        lambda text: "\n" + text.replace("\n", " \n\n\t\n"),
        lambda text: "".join(text.splitlines(keepends=True)[:4]).rstrip(),
        lambda text: text + "\0" * 100,
        lambda text: "\n".join(json.dumps(each, sort_keys=True) for each in LINES),
    ],
)
def test_a_file_that_an_editor_saved_again_reads_the_same(tmp_path, resave):
    (path := tmp_path / "records.jsonl").write_bytes(resave(SAMPLE.read_text()).encode())
    assert chosen(path) == ("winograd", (6, 16))


@pytest.mark.parametrize("length", [1, 40, -2])
def test_a_torn_line_loses_only_itself(tmp_path, length):
    text = SAMPLE.read_text()
    (path := tmp_path / "records.jsonl").write_text(text + text.splitlines()[0][:length])
    with pytest.warns(UserWarning, match="line 7 of"):
        assert chosen(path) == ("winograd", (6, 16))


@pytest.mark.parametrize(
    "other", [{"cpu": "Z80"}, {"threads": 255}, {"workload": "x", "cpu": "Z80"}]
)
def test_a_faster_time_from_another_machine_does_not_win(tmp_path, other):
    here = {"cpu": host().model, "threads": tedsl.get_num_threads()}
    elsewhere = [LINES[1] | here | other | {"seconds": 1e-9}] * 9
    assert (
        chosen(written(tmp_path, [*elsewhere, *(each | here for each in LINES)]))[0] == "winograd"
    )


def test_a_failed_trial_never_wins(tmp_path):
    failed = LINES[3] | {"seconds": None, "error": "wrong answer"}
    assert chosen(written(tmp_path, [failed, LINES[1]]))[0] == "spatial_pack"
    with pytest.warns(UserWarning, match="no record in"):
        assert chosen(written(tmp_path, [failed]))[0] == "direct"


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (LINES[0] | {"format": 2}, "line 2 of .* has format 2"),
        (LINES[0] | {"seconds": "fast"}, "line 2 of .* its `seconds` is 'fast'"),
        (LINES[0] | {"seconds": -1}, "its `seconds` is -1"),
        (LINES[0] | {"config": None}, "its `config` is None"),
        ({"name": "x"}, "no `format`"),
        ([1, 2], "no `format`"),
    ],
)
def test_a_line_that_is_no_record_is_named(tmp_path, line, complaint):
    with pytest.raises(tedsl.CallError, match=complaint):
        chosen(written(tmp_path, [LINES[0], line]))


def test_a_file_of_another_kind_is_refused_and_left_alone(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(contents := b"\x08\x07\x12\xff\xfe")
    with pytest.raises(tedsl.CallError, match=r"line 1 of .* is not a tuning record"):
        tedsl.autotune(lambda cfg: None, records=path)
    assert path.read_bytes() == contents
    with pytest.raises(tedsl.CallError, match="cannot read tuning records"):
        tedsl.use_records(tmp_path / "absent.jsonl")
