"""Hypothesis strategies."""

from hypothesis import strategies as st

from convcache import Measurement, Problem
from convcache._core import summary
from convcache.v1.dnn_pb2 import AlgorithmProto

texts = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8)

# Close enough together that ties, and gaps on both sides of 3%, are common.
times = st.sampled_from([1.0, 1.01, 1.02, 1.029, 1.031, 1.05, 1.06, 2.0, 8.0])
maybe_times = st.none() | times
seldom = st.sampled_from([False, False, False, True])
sizes = st.sampled_from([0, 1, 100, 201, 2**40])
limits = st.none() | sizes
sources = st.sampled_from("abcd")


def measurements(seconds=maybe_times, failed=seldom):
    return st.builds(
        Measurement,
        st.integers(0, 5).map(lambda algo_id: AlgorithmProto(algo_id=algo_id)),
        seconds=seconds,
        workspace=st.none() | sizes,
        failed=failed,
    )


writes = st.tuples(st.lists(measurements(), max_size=4), sources, limits)
histories = st.lists(writes, max_size=8)


@st.composite
def convolutions(draw, kinds=summary.KINDS.names[:4], ranks=(1, 2, 3), **fixed):
    rank, groups = draw(st.sampled_from(ranks)), draw(st.integers(1, 3))
    small = st.integers(1, 4)

    def spatial(values):
        return draw(st.lists(values, min_size=rank, max_size=rank))

    channels = draw(small)
    options = {
        "kind": draw(st.sampled_from(kinds)),
        "dtype": draw(st.sampled_from(summary.DTYPES.names)),
        "layout": draw(st.sampled_from(summary.LAYOUTS.names)),
        "variant": draw(texts),
    } | {name: draw(strategy) for name, strategy in fixed.items()}
    if options["kind"] == "forward_bias_activation":
        options["activation"] = draw(st.sampled_from(summary.ACTIVATIONS.names))
        for scale in ("conv_scale", "side_input_scale", "leakyrelu_alpha"):
            options[scale] = draw(st.sampled_from([0, 0.1, 1, -2]))
    return Problem.convolution(
        [draw(small), channels * groups, *spatial(st.integers(20, 40))],
        [draw(small) * groups, channels, *spatial(small)],
        stride=spatial(small),
        padding=spatial(st.integers(0, 3)),
        dilation=spatial(small),
        groups=groups,
        **options,
    )
