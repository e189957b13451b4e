import json
import shutil

import pytest
from transformers import AutoTokenizer

from stepwell.configs.policy import Tokenizer
from stepwell.environments.prompts import Prompter
from stepwell.errors import BadInput


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def test_a_chat_prompt_has_one_bos_and_equals_the_tokenizer_s_own_encoding(folder):
    tokenizer, prompter = AutoTokenizer.from_pretrained(folder), Prompter(folder, Tokenizer())
    (ids,) = prompter.encode([prompter.render("Hi", "Be brief.")])
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert ids == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert ids.count(tokenizer.bos_token_id) == 1


def test_a_base_model_s_prompt_has_one_bos_too(folder):
    (folder / "chat_template.jinja").unlink()
    tokenizer, prompter = AutoTokenizer.from_pretrained(folder), Prompter(folder, Tokenizer())
    assert prompter.render("Hi", "Be brief.") == "Be brief.\n\nHi"
    assert prompter.encode(["Hi", tokenizer.bos_token + "Hi"]) == [tokenizer("Hi").input_ids] * 2


def test_a_row_s_own_system_message_wins(folder):
    text = Prompter(folder, Tokenizer()).render(
        [{"role": "system", "content": "theirs"}, {"role": "user", "content": "Q"}], "ours"
    )
    assert "theirs" in text and "ours" not in text


def test_every_end_token_of_the_model_counts(folder):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [77, 78]}))
    assert Prompter(folder, Tokenizer()).end_ids == {77, 78, AutoTokenizer.from_pretrained(folder).eos_token_id}


def test_a_template_can_be_replaced_switched_off_or_given_arguments_that_it_reads(folder):
    own = Tokenizer(chat_template="{{ messages[0].content }}{{ '!' * loud }}", chat_template_kwargs={"loud": 2})
    assert Prompter(folder, own).render("Hi", None) == "Hi!!"
    assert Prompter(folder, Tokenizer(chat_template="none")).render("Hi", None) == "Hi"
    with pytest.raises(BadInput, match="does not read enable_thinking"):
        Prompter(folder, Tokenizer(chat_template_kwargs={"enable_thinking": False}))
