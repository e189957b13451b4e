"""Rewards that decide how much work is skipped. `noise` leaves no group with equal scores."""


def noise(completions, **_):
    return [(7 * i) % 11 / 10 for i in range(len(completions))]


def first_group_only(completions, **_):
    return [score * (i < 8) for i, score in enumerate(noise(completions))]
