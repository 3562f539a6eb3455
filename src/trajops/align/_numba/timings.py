"""The coefficients of `estimate.py`, in nanoseconds. `benchmarks/fit_planner.py` fits and prints them."""

from typing import NamedTuple

from trajops._runtime.cpu.target import HAS_AVX512


class Timings(NamedTuple):
    """Each is the time of one of what it names. A row is one of a pass: two vectors of cells."""

    group: float
    tile: float
    band_row: float  # Finding a row's limits.
    forward_pass: float
    forward_row: float
    backward_row: float
    spilled_row: float  # Extra, as what is kept outgrows the cache.
    # With given costs. "Far" is extra for each cache's worth of input.
    given_pass: float
    given_row: float
    given_far_row: float
    alignment_row: float
    # With packed series.
    x_vector: float  # A row's channel, in one pass.
    crowded_x_vector: float  # Extra, if a strip of x outgrows the first cache.
    y_vector: float
    x_vector_gradient: float
    x_vector_packing: float
    y_square_packing: float
    # With panels. A cell is a vector of one column's rows, and a frame's vector holds its channels.
    panel_cell: float
    panel_channel: float
    short_panel_channel: float  # Extra, if a panel is one vector high.
    far_panel_channel: float
    frame_vector_packing: float
    frame_vector_clearing: float
    block_gradient: float
    block_vector_gradient: float


_AVX512 = Timings(
    group=3000.0,
    tile=140.0,
    band_row=53.0,
    forward_pass=7.5,
    forward_row=7.7,
    backward_row=4.2,
    spilled_row=1.4,
    given_pass=12.0,
    given_row=2.8,
    given_far_row=2.0,
    alignment_row=3.8,
    x_vector=0.33,
    crowded_x_vector=0.1,
    y_vector=0.28,
    x_vector_gradient=0.72,
    x_vector_packing=2.3,
    y_square_packing=50.0,
    panel_cell=2.4,
    panel_channel=0.1,
    short_panel_channel=0.025,
    far_panel_channel=0.017,
    frame_vector_packing=2.8,
    frame_vector_clearing=1.7,
    block_gradient=10.6,
    block_vector_gradient=0.27,
)
# From a Zen 1 core, where the chosen layout is 2.5% slower than the best on average, and 19% at worst.
_AVX2 = Timings(
    group=5600.0,
    tile=280.0,
    band_row=110.0,
    forward_pass=15.0,
    forward_row=27.0,
    backward_row=10.0,
    spilled_row=2.8,
    given_pass=25.0,
    given_row=6.3,
    given_far_row=3.6,
    alignment_row=8.6,
    x_vector=0.56,
    crowded_x_vector=0.18,
    y_vector=0.52,
    x_vector_gradient=1.1,
    x_vector_packing=4.2,
    y_square_packing=83.0,
    panel_cell=4.9,
    panel_channel=0.16,
    short_panel_channel=0.048,
    far_panel_channel=0.017,
    frame_vector_packing=5.9,
    frame_vector_clearing=3.2,
    block_gradient=20.0,
    block_vector_gradient=0.52,
)

TIMINGS = _AVX512 if HAS_AVX512 else _AVX2
