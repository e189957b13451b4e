import pytest

from stepwell.configs.grid import expand
from stepwell.errors import BadInput


def test_commas_inside_brackets_and_quotes_do_not_split():
    trials = expand(["a=[1,2],[3]", "b='x,y',it's", "c={d: 1, e: 2}"])
    assert [varied for _, varied in trials] == [[a, b] for a in ("a=[1,2]", "a=[3]") for b in ("b='x,y'", "b=it's")]
    assert all(overrides[-1] == "c={d: 1, e: 2}" for overrides, _ in trials)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["a=1"], "nothing varies"),
        (["a=1,"], "empty"),
        (["a=1,1"], "repeated"),
        ([f"{k}=1,2" for k in "abcdefgh"], "256"),
    ],
)
def test_a_grid_that_makes_no_sense_is_refused(overrides, message):
    with pytest.raises(BadInput, match=message):
        expand(overrides)
