"""Examples as tokens: base models, documents, merges and the length limit."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from stepwell.configs.policy import TokenizerConfig
from stepwell.environments.cells import BadRow
from stepwell.environments.example_encoder import ExampleEncoder
from stepwell.environments.examples import Example
from stepwell.environments.plain_text import PlainText
from stepwell.environments.prompts import CHUNK_CHARS, Prompter
from tests.tiny import BOS, EOS, tiny_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}</s>\n{% endfor %}"
    "{{ 'assistant:\n' if add_generation_prompt }}"
)


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


@pytest.fixture(scope="module")
def chat(folder):
    return Prompter(folder, TokenizerConfig())


@pytest.fixture(scope="module")
def base(folder):
    return Prompter(folder, TokenizerConfig(chat_template="none"))


def merging(folder, template):
    """Like SentencePiece, it puts a space before a whole text. It merges two line breaks, and a space with `4`."""
    pieces = ["</s>", *"▁\n:4=Qaeinrstu", "\n\n", "▁4"]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("\n", "\n"), ("▁", "4")]))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", chat_template=template).save_pretrained(
        folder
    )
    return Prompter(folder, TokenizerConfig())


def test_a_base_model_learns_a_completion_and_eos_after_grpo_s_prompt(base):
    (group,) = ExampleEncoder(base, 99).encode(Example("2 + 2 =", [" 4"]), "Add.")
    assert group.prompt_ids == base.encode([base.render("2 + 2 =", "Add.")])[0]
    assert group.prompt_ids + group.replies[0].ids == tiny_tokenizer()("Add.\n\n2 + 2 = 4</s>").input_ids
    assert ExampleEncoder(base, 99).encode(Example("2 + 2 =", [" 4</s>"]), "Add.") == [group]


def test_without_a_template_messages_are_paragraphs(base):
    reply = [message("assistant", "A"), message("user", "R"), message("assistant", "B")]
    groups = ExampleEncoder(base, 99).encode(Example("Q", [reply]), None)
    assert [(each.prompt, each.replies[0].text) for each in groups] == [
        ("Q", "\n\nA</s>"),
        ("Q\n\nA\n\nR", "\n\nB</s>"),
    ]


@pytest.mark.parametrize("text", ["Once upon", "Once upon</s>", "<s>Once upon"])
def test_a_text_row_trains_all_but_its_first_token_and_ends_with_eos(chat, base, text):
    for prompter in (chat, base):
        (group,) = ExampleEncoder(prompter, 99).encode(Example(None, [text]), "Unused.")
        assert group.prompt_ids + group.replies[0].ids == tiny_tokenizer()("Once upon</s>").input_ids
        assert (group.prompt_ids, group.replies[0].ids[-1], all(group.replies[0].is_trained)) == ([BOS], EOS, True)


@pytest.mark.parametrize(("prompt", "reply", "pieces"), [("Q= ", "4", ["4"]), ("Q=", " 4", ["▁4"]), ("Q=", "4", ["4"])])
def test_a_reply_neither_merges_with_its_prompt_nor_gains_a_space(tmp_path, prompt, reply, pieces):
    prompter = merging(tmp_path, None)
    (group,) = ExampleEncoder(prompter, 99).encode(Example(prompt, [reply]), None)
    assert group.prompt_ids == prompter.encode([prompt])[0]
    assert [prompter.spell([i]) for i in group.replies[0].ids] == [*pieces, "</s>"]


@pytest.mark.parametrize(("first", "lengths"), [("a", [3]), ("\na", [1, 2])])
def test_a_turn_that_would_merge_with_its_header_in_later_prompts_ends_its_sequence(tmp_path, first, lengths):
    prompter, question = merging(tmp_path, TEMPLATE), message("user", "Q")
    messages = [question, message("assistant", first), *[question, message("assistant", "4")] * 2]
    groups = ExampleEncoder(prompter, 999).encode(Example("Q", [messages[1:]]), None)
    assert [group.replies[0].text.count("assistant") + 1 for group in groups] == lengths
    assert groups[0].replies[0].text.startswith(f"{first}</s>")
    last = groups[-1].prompt_ids + groups[-1].replies[0].ids
    assert last[:-2] == prompter.encode([prompter.render(messages[:-1], None)])[0]


@pytest.mark.parametrize("example", [Example("Q", ["A"]), Example("Q", ["A", "Longer"]), Example(None, ["Text"])])
def test_the_limit_is_exact(chat, example):
    (group,) = ExampleEncoder(chat, 999).encode(example, None)
    length = len(group.prompt_ids) + max(len(reply.ids) for reply in group.replies)
    assert ExampleEncoder(chat, length).encode(example, None) == [group]
    assert ExampleEncoder(chat, length - 1).encode(example, None) is None


def test_a_huge_text_is_not_tokenised_whole(chat, monkeypatch):
    huge, sizes, encode, encode_plain = "word " * 10**6, [], Prompter.encode, PlainText.encode
    monkeypatch.setattr(Prompter, "encode", lambda self, texts: sizes.extend(map(len, texts)) or encode(self, texts))
    monkeypatch.setattr(PlainText, "encode", lambda self, text: sizes.append(len(text)) or encode_plain(self, text))
    for example in (Example(huge, ["A"]), Example("Q", [huge]), Example(None, [huge])):
        assert ExampleEncoder(chat, 512).encode(example, None) is None
    assert sum(sizes) < 4 * CHUNK_CHARS


@pytest.mark.parametrize(
    ("example", "problem"),
    [
        (Example("Q", [[message("assistant", "A", weight=0)]]), "nothing to train on"),
        (Example("Q", [" "]), "empty reply"),
        (Example(None, [""]), "empty text"),
        (
            Example("Q", ["A", [message("assistant", "A", weight=0), message("user", "R"), message("assistant", "B")]]),
            "differ before",
        ),
    ],
)
def test_a_row_that_gives_nothing_to_train_on_is_refused(chat, example, problem):
    with pytest.raises(BadRow, match=problem):
        ExampleEncoder(chat, 99).encode(example, None)
