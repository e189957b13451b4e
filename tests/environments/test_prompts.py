import json
import shutil
import sys
from datetime import date
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from stepwell.configs.policy import TokenizerConfig
from stepwell.environments.prompts import CHUNK_CHARS, Prompter
from stepwell.environments.tokenizer import load_tokenizer
from stepwell.errors import BadInput
from tests.optional import require
from tests.tiny import CHAT_TEMPLATE


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def test_a_chat_prompt_has_one_bos_and_equals_the_tokenizer_s_own_encoding(folder):
    tokenizer, prompter = AutoTokenizer.from_pretrained(folder), Prompter(folder, TokenizerConfig())
    (ids,) = prompter.encode([prompter.render("Hi", "Be brief.")])
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert ids == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert ids.count(tokenizer.bos_token_id) == 1


def test_a_base_model_s_prompt_has_one_bos_too(folder):
    (folder / "chat_template.jinja").unlink()
    tokenizer, prompter = AutoTokenizer.from_pretrained(folder), Prompter(folder, TokenizerConfig())
    assert prompter.render("Hi", "Be brief.") == "Be brief.\n\nHi"
    assert prompter.encode(["Hi", tokenizer.bos_token + "Hi"]) == [tokenizer("Hi").input_ids] * 2


def test_a_row_s_own_system_message_wins(folder):
    text = Prompter(folder, TokenizerConfig()).render(
        [{"role": "system", "content": "theirs"}, {"role": "user", "content": "Q"}], "ours"
    )
    assert "theirs" in text and "ours" not in text


def test_every_end_token_of_the_model_counts(folder):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [77, 78]}))
    assert Prompter(folder, TokenizerConfig()).end_ids == {77, 78, AutoTokenizer.from_pretrained(folder).eos_token_id}


def test_a_template_can_be_replaced_switched_off_or_given_arguments_that_it_reads(folder):
    own = TokenizerConfig(chat_template="{{ messages[0].content }}{{ '!' * loud }}", chat_template_kwargs={"loud": 2})
    assert Prompter(folder, own).render("Hi", None) == "Hi!!"
    assert Prompter(folder, TokenizerConfig(chat_template="none")).render("Hi", None) == "Hi"
    with pytest.raises(BadInput, match="does not read enable_thinking"):
        Prompter(folder, TokenizerConfig(chat_template_kwargs={"enable_thinking": False}))


def opening(text):
    return CHAT_TEMPLATE.replace("assistant\n", f"assistant\n{text}")


def started(text):
    return [{"role": "user", "content": "Is <think> a tag?"}, {"role": "assistant", "content": text}]


# As Qwen3's does, it gives a final reply an empty block of reasoning.
EMPTY_BLOCK = opening("<think>\n").replace(
    "{{ message.content }}", "{{ '<think></think>' if message.role == 'assistant' and loop.last }}{{ message.content }}"
)
# As DeepSeek-R1's does, it leaves a reply's reasoning out.
DROPS_REASONING = opening("<think>\n").replace("message.content", "message.content.split('</think>')[-1]")


@pytest.mark.parametrize("start", ["Let me see: ", "<think>\nHm", "Is"])
def test_a_started_reply_is_continued_as_transformers_does(folder, start):
    prompter = Prompter(folder, TokenizerConfig())
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(started(start), continue_final_message=True)
    assert prompter.encode([prompter.render(started(start), None)]) == [expected["input_ids"]]
    assert prompter.reply_prefix(started(start), None) == start


@pytest.mark.parametrize(
    ("template", "start", "prefix"),
    [
        (CHAT_TEMPLATE, "", ""),
        (opening("<think>\n"), "", "<think>\n"),
        (opening("<think>\n\n</think>\n\n"), "", "<think>\n\n</think>\n\n"),
        (opening("<reasoning>"), "", "<reasoning>"),
        (EMPTY_BLOCK, "", "<think>\n"),
        (EMPTY_BLOCK, "It is", "<think></think>It is"),
        (EMPTY_BLOCK, "<think>Hm", "<think>Hm"),
        (DROPS_REASONING, "<think>Hm</think>It is", "<think>Hm</think>It is"),
    ],
    ids=range(8),
)
def test_the_reply_prefix_is_all_of_the_prompt_after_the_assistant_s_header(folder, template, start, prefix):
    prompter = Prompter(folder, TokenizerConfig(chat_template=template))
    assert prompter.render(started(start), None) == f"<s><turn>user\nIs <think> a tag?</s><turn>assistant\n{prefix}"
    assert prompter.reply_prefix(started(start), None) == prefix


def test_a_base_model_continues_a_started_reply_too(folder):
    prompter = Prompter(folder, TokenizerConfig(chat_template="none"))
    assert prompter.render(started("Yes,"), None) == "Is <think> a tag?\n\nYes,"
    assert (prompter.reply_prefix(started("Yes,"), None), prompter.reply_prefix("Q", None)) == ("Yes,", "")


def test_reasoning_tags_stay_in_a_reply_even_as_special_tokens(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["</think>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    assert Prompter(folder, TokenizerConfig()).decode(tokenizer.encode("Hm</think>5</s>")) == "Hm</think>5"


@pytest.mark.parametrize("form", ["%d %b %Y", "%Y-%m-%d", "%A, %B %-d, 100%%d"])
def test_a_template_s_clock_shows_the_given_date(folder, form):
    day = date(2021, 3, 4)
    template = f"{{% if strftime_now is defined %}}{{{{ strftime_now('{form}') }}}}{{% endif %}}{CHAT_TEMPLATE}"
    text = Prompter(folder, TokenizerConfig(chat_template=template), today=day).render("Hi", None)
    assert text == day.strftime(form) + Prompter(folder, TokenizerConfig()).render("Hi", None)


@pytest.fixture
def mistral(folder):
    """With the first 2,000 tokens of a real tekken.json."""
    tekken = json.loads((Path(require("mistral_common").__file__).parent / "data/tekken_240718.json").read_bytes())
    tekken["vocab"] = tekken["vocab"][:1000]
    tekken["config"] |= {"default_vocab_size": 2000, "num_vocab_tokens": 1000}
    (folder / "tekken.json").write_text(json.dumps(tekken))
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "mistral"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_a_mistral_model_keeps_its_chat_template_beside_tekken_json(mistral):
    assert Prompter(mistral, TokenizerConfig()).render("Hi", None) == "<s><turn>user\nHi</s><turn>assistant\n"
    (mistral / "chat_template.jinja").unlink()
    (mistral / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    assert load_tokenizer(mistral).chat_template == CHAT_TEMPLATE


def test_with_tekken_json_alone_a_prompt_has_mistral_common_s_tokens(mistral, monkeypatch):
    for name in ("chat_template.jinja", "tokenizer.json", "tokenizer_config.json"):
        (mistral / name).unlink()
    chat, prompter = [{"role": "user", "content": "Is it 12?"}], Prompter(mistral, TokenizerConfig())
    expected = AutoTokenizer.from_pretrained(mistral, mistral_format=True).apply_chat_template(chat)["input_ids"]
    assert prompter.encode([prompter.render(chat, None)]) == [expected]
    assert Prompter(mistral, TokenizerConfig(chat_template="none")).encode(["Hi"])[0][0] == expected[0]
    monkeypatch.setitem(sys.modules, "mistral_common.integrations.chat_templates.chat_templates", None)
    with pytest.raises(BadInput, match="Install mistral-common"):
        Prompter(mistral, TokenizerConfig())


def test_a_long_text_is_tokenised_only_as_far_as_its_limit_needs(folder, monkeypatch):
    prompter, seen = Prompter(folder, TokenizerConfig(chat_template="none")), []
    assert prompter.lengths(["ab", "a" * (CHUNK_CHARS + 9)], CHUNK_CHARS + 11) == [3, CHUNK_CHARS + 10]
    encode = prompter.encode
    monkeypatch.setattr(prompter, "encode", lambda texts: seen.extend(texts) or encode(texts))
    assert prompter.lengths(["a" * 15_000_000], 1024) == [pytest.approx(15_000_000, rel=0.001)]
    assert sum(map(len, seen)) == CHUNK_CHARS
    monkeypatch.setattr("stepwell.environments.prompts._LONGEST_EXACT", CHUNK_CHARS)
    assert prompter.lengths(["a" * (CHUNK_CHARS + 9)], CHUNK_CHARS + 11)[0] >= CHUNK_CHARS + 11
    assert max(map(len, seen)) == CHUNK_CHARS
