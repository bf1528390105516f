import subprocess
import sys

import pytest

import pillion.engine
from pillion.engine import SettingError, Settings, format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("8g", 8 << 30),
        ("8GiB", 8 << 30),
        ("8 GB", 8 * 10**9),
        ("1.5G", 3 << 29),
        (" 512m\r\n", 512 << 20),
        (4096, 4096),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


def test_sizes_are_shown_in_their_largest_unit():
    assert list(map(format_size, [0, 1023, 1024, 3 << 29])) == ["0 B", "1023 B", "1.0 KiB", "1.5 GiB"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("memory", "lots"),
        ("memory", "-1g"),
        ("memory", "1e999"),
        ("state_size", None),
        ("threads", 0),
        ("context", 1.5),
        ("parallel", None),
        ("queue", -1),
        ("cache_type", "q4_0"),
        ("state_days", float("nan")),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(SettingError, match=name):
        Settings(**{name: value})


def test_every_exported_name_exists_but_the_import_loads_nothing_heavy():
    assert all(hasattr(pillion.engine, name) for name in pillion.engine.__all__)
    check = "import sys, pillion.engine; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
