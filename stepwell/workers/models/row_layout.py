"""Where the prompts and replies of a packed row lie, and which of them go through a kernel together."""

from collections.abc import Iterator, Sequence

Tree = tuple[int, Sequence[int]]
"""A prompt's length, and its replies' lengths."""

FREE_PADDING = 16
"""Spans up to this long share a bucket whatever their lengths: another call costs more than the padding."""


def spans_of(trees: Sequence[Tree]) -> Iterator[tuple[range, list[range]]]:
    """The indices of each prompt and of its replies."""
    end = 0
    for prompt_length, reply_lengths in trees:
        spans = [range(end, end := end + prompt_length)]
        for length in reply_lengths:
            spans.append(range(end, end := end + length))
        yield spans[0], spans[1:]


def merge_prefixes(trees: Sequence[Tree], ids: Sequence[int]) -> tuple[list[int], list[int]]:
    """The tokens that are the first with their id and history, and for every token its equal's place among those.

    Prompts share a system message, and replies often begin alike.
    """
    kept: list[int] = []
    places: list[int] = []
    trie: dict[tuple[int, int], int] = {}

    def follow(node: int, span: range) -> int:
        for token in span:
            node = trie.setdefault((node, ids[token]), len(kept))
            if node == len(kept):
                kept.append(token)
            places.append(node)
        return node

    for prompt, replies in spans_of(trees):
        end = follow(-1, prompt)
        for reply in replies:
            follow(end, reply)
    return kept, places


def by_length(spans: Sequence[range]) -> list[list[range]]:
    """The spans that aren't empty, longest first, in buckets that padding would not make much more than double."""
    buckets: list[list[range]] = []
    for span in sorted(filter(None, spans), key=len, reverse=True):
        if not buckets or len(buckets[-1][0]) > max(2 * len(span), FREE_PADDING):
            buckets.append([])
        buckets[-1].append(span)
    return buckets
