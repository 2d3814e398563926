import pytest
from hypothesis import given
from hypothesis import strategies as st

from convcache import Measurement
from convcache._core.answer import served_candidate
from convcache._formats.miopen import records
from convcache.v1.dnn_pb2 import AlgorithmProto
from support import strategies
from support.entries import entry_of, write

KEY = "64-56-56-3x3-64-56-56-32-1x1-1x1-1x1-0-NCHW-FP32-F"
GEMM = "miopenConvolutionFwdAlgoGEMM"


def read(*lines):
    return list(records.read(enumerate(lines, 1)))


def items(line):
    return [item.split(",")[0] for item in line.partition("=")[2].split(";")]


def test_both_value_formats_may_share_a_line():
    [(_, item)] = read(
        f"{KEY}=GemmFwdRest:0.5,109194117120,{GEMM};{GEMM}:New<1-2>,2e-3,0,a,<unused>"
    )
    new, old = item.measurements
    assert (new.name, new.seconds, new.workspace) == ("GemmFwdRest", 0.0005, 109_194_117_120)
    assert (old.name, old.seconds, old.workspace) == ("New<1-2>", 2e-6, 0)
    assert new.algorithm.algo_id == 91
    assert not old.HasField("algorithm")


def test_the_first_of_a_repeated_key_or_solver_wins():
    first, second = read(f"{KEY}=A:2,0,{GEMM};A:1,0,{GEMM}", f"{KEY}=B:1,0,{GEMM}")
    assert [m.seconds for m in first.item.measurements] == [0.002]
    assert second == records.RepeatedKey(2)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("# a comment", "not KEY=ITEM"),
        (f"{KEY}=", "not KEY=ITEM"),
        (f"{KEY[:20]}=A:1,0,{GEMM}", "not a MIOpen key"),
        (f"{KEY}=A:1,0", "not SOLVER:TIME"),
        (f"{KEY}=A:1,0,miopenConvolutionFwdAlgoImpli", "not SOLVER:TIME"),
        (f"{KEY}=A:1,5,0,{GEMM}", "not SOLVER:TIME"),
        (f"{KEY}=A\0:1,0,{GEMM}", "not SOLVER:TIME"),
        (f"{KEY}=A:nan,0,{GEMM}", "the time of A"),
        (f"{KEY}=A:--1,0,{GEMM}", "the time of A"),
        (f"{KEY}=A:1,-5,{GEMM}", "the workspace of A"),
        (f"{KEY}=A:1,{2**64},{GEMM}", "the workspace of A"),
        (f"{KEY}=\udcff:1,0,{GEMM}", "not ASCII"),
        ("2x64x56x56x1xNCHWxFP32xF=nothing", "not SOLVER:PARAMETERS"),
    ],
)
def test_a_bad_line_has_a_cause_and_hides_no_later_line(line, cause):
    bad, good = read(line, f"{KEY}=A:1,0,{GEMM}")
    assert bad.number == 1
    assert cause in bad.cause
    assert good.item.measurements


named = st.builds(
    Measurement,
    name=st.sampled_from("ABCDE"),
    seconds=st.none() | strategies.times | st.just(1.0000001),
    failed=strategies.seldom,
    workspace=st.just(0),
)


@given(st.lists(st.tuples(st.lists(named), strategies.sources)))
def test_miopen_would_pick_what_we_serve(history):
    entry = entry_of()
    for step in history:
        write(entry, *step)
    line, served = records.format_find_line(entry), served_candidate(entry)
    if served is None:
        assert line is None
        return
    times = {name: float(time) for name, time in (item.split(":") for item in items(line))}
    ours = times.pop(served.name)
    assert all(time > ours for time in times.values())
    clearly_slower = {c.name for c in entry.candidates if c.seconds > served.seconds * 1.001}
    assert times.keys() == clearly_slower - {c.name for c in entry.candidates if c.withheld}


def test_a_family_is_supplied_for_solvers_that_were_recorded_without_one():
    names = ["ConvMlirIgemmFwd", "GemmFwdRest", "ConvWinoFuryRxS<2-3>", "fft", "ConvAsm1x1U"]
    entry = entry_of(
        [Measurement(name=name, seconds=n, workspace=0) for n, name in enumerate(names, 1)]
    )
    families = [item.split("FwdAlgo")[1] for item in records.format_find_line(entry).split(";")]
    assert families == ["ImplicitGEMM", "GEMM", "Winograd", "FFT", "Direct"]


def test_text_from_elsewhere_cannot_break_a_line():
    results = [
        Measurement(name="A", seconds=1, workspace=0, native=f"{GEMM},x;B:0,0,{GEMM}\n".encode()),
        Measurement(name="B:0,0;\n", seconds=2, workspace=0),
    ]
    assert records.format_find_line(entry_of(results)) == (
        f"{KEY}=A:1000,0,miopenConvolutionFwdAlgoDirect"
    )
    assert records.format_find_line(entry_of([Measurement(AlgorithmProto(algo_id=1))])) is None
