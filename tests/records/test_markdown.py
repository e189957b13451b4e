import pytest
from markdown_it import MarkdownIt

from stepwell.records.markdown import fenced, table

HOSTILE = ["![x](http://example.test/a.png)", "<script>1</script>", "```\n# out\n````", "a | b\n\n_c_ `d` \\"]


@pytest.mark.parametrize("text", HOSTILE)
def test_a_code_block_holds_any_text(text):
    (token,) = MarkdownIt().parse(fenced(text))
    assert (token.type, token.content) == ("fence", f"{text}\n")


@pytest.mark.parametrize("text", HOSTILE)
def test_a_table_cell_holds_any_text(text):
    tokens = MarkdownIt().enable("table").parse(table(["head"], [[text]]))
    cells = [[(part.type, part.content) for part in token.children] for token in tokens if token.type == "inline"]
    assert cells == [[("text", "head")], [("text", " ".join(text.split()))]]
