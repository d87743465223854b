from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise.search.advice.largest import largest

lines = st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 5000), st.integers(0, 3)), min_size=1, max_size=3)


@settings(max_examples=200)
@given(lines, st.integers(0, 2 * 10**6), st.integers(1, 700), st.integers(1, 600), st.sampled_from([1, 7, 64]))
def test_the_limit_is_that_of_a_plain_scan(lines, room, start, most, step):
    def spare(size):
        size = -(-size // step) * step
        return room - max(fixed + slope * size + bend * size * size for fixed, slope, bend in lines)

    assert largest(spare, start, most) == max((n for n in range(1, most + 1) if spare(n) >= 0), default=0)


def test_a_straight_line_takes_four_tries():
    tries = []

    def spare(size):
        tries.append(size)
        return 10**9 - 12_345 * size

    assert largest(spare, 1, 10**8) == 81_004
    assert len(tries) == 4
