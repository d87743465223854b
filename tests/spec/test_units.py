import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwise import InputError, Settings
from shardwise.spec import units


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("24GB", 24 * 10**9),
        ("24 GiB", 24 * 2**30),
        ("24g", 24 * 2**30),
        (" 24gb ", 24 * 10**9),
        ("1.5Gi", 3 * 2**29),
        ("500,000B", 500_000),
        ("1e9", 10**9),
        (4096, 4096),
    ],
)
def test_sizes_as_people_type_them(text, size):
    assert units.parse_bytes(text) == size


def test_lengths_are_binary_and_token_counts_decimal():
    assert units.parse_count("8k", "--seq") == units.parse_count("8,192", "--seq") == 8192
    assert units.parse_tokens("1T") == units.parse_tokens("1e12") == units.parse_tokens("1000B") == 10**12


def test_rates_tell_bits_from_bytes():
    assert {units.parse_rate(text) for text in ("3200Gbit/s", "3200 Gbps", "3.2Tb/s", "400GB/s")} == {400e9}


@pytest.mark.parametrize("text", ["", "0", "-1", "abc", "1,5GB", "24XB", "nan", "inf", "1e999", "1..2", "٢٤", True])
def test_a_bad_size_is_refused(text):
    with pytest.raises(InputError, match="--reserve"):
        units.parse_bytes(text, "--reserve")


@given(st.text("0123456789.,_-+ eEkKgGiBb/stps", max_size=12) | st.text() | st.floats() | st.integers())
def test_only_our_own_errors_come_out(value):
    for parse in (units.parse_bytes, units.parse_count, units.parse_tokens, units.parse_number, units.parse_rate):
        with contextlib.suppress(InputError):
            assert parse(value, "--flag") >= 0


@given(st.integers(1, 2**50))
def test_a_printed_size_reads_back(size):
    assert units.parse_bytes(units.format_bytes(size)) == pytest.approx(size, rel=0.05)


def test_settings_take_other_spellings_and_suggest_the_nearest():
    given = Settings(precision="BFloat16-True", seq="4k", shard="zero3", recompute="12", lora_targets="q_proj, v_proj")
    assert (given.precision, given.seq, given.shard, given.recompute) == ("bf16-true", 4096, "full", 12)
    assert given.lora_targets == ("q_proj", "v_proj")
    with pytest.raises(InputError, match="did you mean `adamw`"):
        Settings(optimizer="adamww")
    with pytest.raises(InputError, match="--batch must be a whole number"):
        Settings(batch=1.5)
