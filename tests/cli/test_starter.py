import pytest

from stepwell.cli.starter.rewards import close, correct


@pytest.mark.parametrize("saved", ["12", " 12 ", "12.0", "12,00", "1.2E+01", "1,20E+01", "\uff11\uff12"])
def test_the_starter_s_rewards_read_an_answer_however_a_spreadsheet_saved_it(saved):
    assert [correct(reply, saved, "stop") for reply in ("It is 12.", "120")] == [1, 0]
    assert [close(reply, saved) for reply in ("12", "120")] == [1, 0.5]


def test_an_answer_that_is_no_number_does_not_stop_the_run():
    assert correct("12", "n/a", "stop") == 0
