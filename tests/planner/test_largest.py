"""The search for the largest value, on made-up programs."""

import pytest

from gpumagic.dryrun.largest import Largest, Refused


def program(full_at, power=1, accepts=lambda value: True):
    def load_at(value):
        if not accepts(value):
            raise Refused(f"not {value}")
        return 0.2 + 0.8 * (value / full_at) ** power if value <= full_at else None

    return load_at


@pytest.mark.parametrize("power", [1, 2, 3])
@pytest.mark.parametrize("full_at", [1, 5, 100, 1001, 77_777])
def test_the_answer_fits_and_is_within_the_precision(full_at, power):
    search = Largest(program(full_at, power))
    assert full_at / 1.03 - 1 < search.find(8, 1.03) <= full_at
    assert len(search.loads) <= 14


@pytest.mark.parametrize(
    ("multiple", "start", "full_at", "expected"), [(16, 192, 150, 144), (14, 224, 400, 392), (8, 8, 70, 64)]
)
def test_values_that_are_no_multiple_do_not_end_it(multiple, start, full_at, expected):
    search = Largest(program(full_at, 2, lambda value: value % multiple == 0))
    assert search.find(start, 1.03) == expected


def test_a_refused_range_is_a_limit():
    assert Largest(program(5000, 1, lambda value: value <= 1024)).find(512, 1.03) == 1024
    assert Largest(program(1, 1, lambda value: value > 1)).find(8, 1.03) == 0


def test_a_step_is_kept_and_a_value_without_effect_has_no_answer():
    assert Largest(program(100), step=7).find(7, 1.03) == 98
    assert Largest(lambda value: 0.5).find(8, 1.03) is None


def test_a_forecast_sets_the_aim_and_one_try_confirms_it():
    search = Largest(program(1000, 3), forecast=lambda: program(1000, 3))
    assert 1000 / 1.03 - 1 < search.find(8, 1.03) <= 1000 and len(search.loads) == 2


def test_a_forecast_that_promises_too_much_does_not_become_the_answer():
    search = Largest(program(1000, 3), forecast=lambda: program(1500, 3))
    assert 1000 / 1.03 - 1 < search.find(8, 1.03) <= 1000
