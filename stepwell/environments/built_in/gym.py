"""The built-in `reasoning_gym` reward."""

import functools
from collections.abc import Callable
from typing import Any

from stepwell.environments.built_in.answers import enclosed
from stepwell.environments.built_in.reasoning import own_words, without_reasoning


def reasoning_gym(
    completion: str,
    reasoning_gym: str,
    question: str,
    metadata: dict[str, Any],
    answer: Any = None,
    reply_prefix: str = "",
) -> float:
    """The task's own score, from 0 to 1. Some tasks have no single answer, and judge by `metadata`."""
    marked = enclosed(without_reasoning(reply_prefix + completion))
    given = max(marked)[1] if marked else own_words(completion, reply_prefix)
    return float(_scorer(reasoning_gym)(given, {"question": question, "answer": answer, "metadata": metadata}))


@functools.cache
def _scorer(task: str) -> Callable[[str, dict[str, Any]], float]:
    import reasoning_gym as library  # an extra, and slow to import

    scorer: Callable[[str, dict[str, Any]], float] = library.get_score_answer_fn(task)
    return scorer
