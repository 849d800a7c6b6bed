"""Any text is either a target that LLVM accepts, or a TargetError."""

import pickle
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tedsl
from tedsl import Target, TargetError, te
from tedsl.target.cpus import ARCHITECTURES
from tests.support import AARCH64, ARMV7

ONLY_32_BITS = (
    r"athlon(-4|-mp|-tbird|-xp)?$|c3|geode|i\d86|k6|lakemont|pentium|prescott|winchip|yonah"
)


@st.composite
def valid_targets(draw):
    architecture = draw(st.sampled_from(ARCHITECTURES))
    optional = sorted(
        {*architecture.features, *architecture.inert_features} - {architecture.baseline}
    )
    changes = draw(
        st.lists(st.tuples(st.sampled_from("+-"), st.sampled_from(optional)), max_size=4)
    )
    words = [
        f"-mtriple={architecture.triple}",
        f"-mcpu={draw(st.sampled_from(sorted(architecture.cpus)))}",
    ]
    words += [f"-mattr={','.join(map(''.join, changes))}"] * bool(changes)
    return " ".join(["llvm", *draw(st.permutations(words))])


@st.composite
def damaged_targets(draw):
    text = draw(valid_targets() | st.sampled_from(["llvm", ARMV7, AARCH64]))
    pieces = ["-mcpu", " -mattr=", " -num-cores=", " --", "native", *"=,+-'\"\\ \t\n\0\ufeff"]
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(text)))
        inserted = draw(st.sampled_from(pieces) | st.text(max_size=3))
        text = text[:at] + inserted + text[at + draw(st.integers(0, 6)) :]
    return text


@settings(max_examples=300)
@given(damaged_targets() | st.text())
def test_any_text_is_a_target_or_a_target_error(text):
    try:
        target = Target(text)
    except TargetError as error:
        assert len(str(error).splitlines()) >= 2 or "CPU code only" in str(error)
    else:
        assert Target(target.canonical) == Target(str(target)) == target
        assert pickle.loads(pickle.dumps(target)).features == target.features


@settings(max_examples=30)
@given(valid_targets())
def test_every_accepted_target_compiles_with_no_complaint_from_llvm(capfd, text):
    A = te.placeholder((te.var("n"),), name="A")
    B = te.compute(A.shape, lambda i: A[i] * A[i] + 1, name="B")
    s = te.create_schedule(B.op)
    s[B].vectorize(B.op.axis[0])
    assert "default_function" in tedsl.build(s, [A, B], target=text).get_source("asm")
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=haswel", "did you mean `haswell`"),
        ("llvm -mtriple=x86_64-linux-gnu -mattr=+axv2", "`avx2`"),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=cortex-a76", "add -mtriple=aarch64"),
        ("llvm -mcpu=nosuchcpu", "unknown .* CPU 'nosuchcpu'"),
        ("llvm -mpcu=haswell", "`-mcpu`"),
        ("llvm -mtriple=riscv64-linux-gnu", "unsupported triple"),
        ("llvm -mcpu=", "has no value"),
        ("llvm -mcpu=a -mcpu=b", "given twice"),
        ("llvm -mcpu='a", "cannot read"),
        ("cuda", "CPU code only"),
        ("", "starts with `llvm`"),
    ],
)
def test_a_wrong_target_says_what_to_write(text, message):
    with pytest.raises(TargetError, match=message):
        Target(text)


@pytest.mark.parametrize("architecture", ARCHITECTURES[:2], ids=lambda each: each.name)
def test_every_processor_that_llvm_knows_is_a_target(architecture):
    ask = "import llvmlite.binding as b; b.initialize_all_targets(); b.initialize_all_asmprinters()"
    ask += f"; b.Target.from_triple({architecture.triple!r}).create_target_machine('help')"
    listing = subprocess.run([sys.executable, "-c", ask], capture_output=True, text=True).stderr
    names = set(re.findall(r"^  (\S+) +- Select the", listing, re.M))
    assert len(names) > 50
    assert [x for x in names - set(architecture.cpus) if not re.match(ONLY_32_BITS, x)] == []


def test_cores_have_the_features_and_the_order_that_llvm_gives_them():
    arm = lambda options: Target(f"llvm -mtriple=aarch64-linux-gnu {options}")
    assert {"fullfp16", "bf16", "lse"} <= arm("-mcpu=apple-m5").features
    assert {"bf16", "i8mm"} <= arm("-mattr=+v8.8a").features
    in_order = [arm(f"-mcpu=cortex-{each}").is_in_order for each in ("a510", "a520", "a710")]
    assert in_order == [True, True, False]


@pytest.mark.parametrize("feature", ["sve", "sme"])
def test_a_feature_that_no_kernel_uses_is_warned_of(feature):
    with pytest.warns(UserWarning, match=feature):
        Target(f"{AARCH64} -mattr=+{feature}")
