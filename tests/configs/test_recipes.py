import pydantic
import pytest

from stepwell.configs import schema
from stepwell.configs.loader import load_recipe, override_recipe, shipped_recipes
from stepwell.configs.secrets import is_masked, redact
from stepwell.errors import BadInput

MINIMAL = "policy: {model_name: a/b}\ndata: {train: rows.jsonl}\nenv: {rewards: [math]}\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "my recipe.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_recipe(tmp_path / "my recipe.yaml", overrides)

    return load


def test_three_settings_make_a_recipe(load, tmp_path):
    recipe = load(MINIMAL)
    assert (recipe.name, recipe.policy.model_name) == ("my-recipe", "a/b")
    assert recipe.data.train == str(tmp_path / "rows.jsonl")


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipes_load_by_name(name):
    assert load_recipe(name, ["policy.model_name=a/b", "data.train=ages", "env.rewards=[math]"]).name == name


def test_every_field_has_a_description_and_every_section_is_frozen():
    assert not [key for key, field in schema.fields() if not field.description]
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        load_recipe("quickstart").policy.optimizer.lr = 1


@pytest.mark.parametrize("section", [key for key, field in schema.fields() if schema.section_of(field)])
def test_an_unknown_key_is_an_error_at_any_depth(section):
    path = section.replace("rewards", "rewards.0").replace("mixture", "mixture.0").replace("servers", "servers.a")
    with pytest.raises(BadInput, match=f"unknown key {path}.zzz"):
        load_recipe("quickstart", ["data.mixture=[{name: a, train: ages, rewards: [math]}]", f"{path}.zzz=1"])


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("grpo.max_steps", "grpo.max_num_steps"),
        ("policy.generation.temprature", "policy.generation.temperature"),
        ("policy.temperature", "policy.generation.temperature"),
        ("policy.optimizer.learning_rate", "policy.optimizer.lr"),
        ("polcy.precision", "policy"),
    ],
)
def test_an_unknown_key_suggests_the_nearest(typed, meant):
    with pytest.raises(BadInput, match=f"command line: .* Did you mean {meant}\\?"):
        load_recipe("quickstart", [f"{typed}=1"])


def test_defaults_merge_maps_replace_lists_and_keep_each_file_s_paths(load, tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/a.yaml").write_text(
        "data: {train: a.jsonl}\nenv: {rewards: ['r.py:f']}\ngrpo: {seed: 1}\nname: a"
    )
    recipe = load("defaults: [quickstart, base/a.yaml]\ngrpo: {max_num_steps: 7}\ndata: {validation: v.jsonl}")
    assert (recipe.grpo.seed, recipe.grpo.max_num_steps, recipe.policy.optimizer.lr) == (1, 7, 2e-5)
    assert [reward.function for reward in recipe.env.rewards] == [f"{tmp_path}/base/r.py:f"]
    assert (recipe.data.train, recipe.data.validation) == (f"{tmp_path}/base/a.jsonl", f"{tmp_path}/v.jsonl")
    assert recipe.name == "my-recipe"


def test_an_override_s_path_starts_at_the_current_folder(load, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    recipe = load(MINIMAL, "data.train=x.jsonl", "env.rewards.0.function=r.py:f")
    assert recipe.data.train == f"{tmp_path}/elsewhere/x.jsonl"
    assert recipe.env.rewards[0].function == f"{tmp_path}/elsewhere/r.py:f"


def test_interpolation_sees_overrides_and_unstated_defaults(load):
    text = MINIMAL + "grpo: {max_num_steps: '${extra.n}', val_period: '${checkpointing.save_period}'}\nextra: {n: 3}"
    recipe = load(text, "extra.n=5")
    assert (recipe.grpo.max_num_steps, recipe.grpo.val_period) == (5, 10)


def test_values_are_read_as_they_were_meant(load):
    recipe = load(MINIMAL + "logger:\n", "policy.optimizer.lr=1e-6", "data.system_prompt=Note: 007, \\${x}", "name=12")
    assert (recipe.policy.optimizer.lr, recipe.data.system_prompt, recipe.name) == (1e-6, "Note: 007, ${x}", "12")
    assert override_recipe(recipe, ["grpo.seed=1"]).data.system_prompt == "Note: 007, ${x}"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_a_recipe_saved_on_windows_reads_the_same(load, encoding):
    text = MINIMAL + "extra: {word: “café”}\n"
    assert load(text.replace("\n", "\r\n").encode(encoding)) == load(text)


def test_text_in_a_file_stays_as_typed(load):
    recipe = load(
        "defaults: quickstart\nname: 1.10\ndata: {system_prompt: no, answer_key: 007}\ngrpo: {seed: 010}\n"
        "extra: {base: &base {lr: 1e-6, at: 1:30}, more: {<<: *base, day: 2024-01-02, id: '1e3'}}"
    )
    assert (recipe.name, recipe.data.system_prompt, recipe.data.answer_key) == ("1.10", "no", "007")
    assert recipe.grpo.seed == 10
    assert recipe.extra["more"] == {"lr": 1e-6, "at": "1:30", "day": "2024-01-02", "id": "1e3"}


def test_every_path_starts_at_the_recipe(load, tmp_path):
    recipe = load(
        "policy: {model_name: a/b}\ngrpo: {max_rollout_turns: 2}\n"
        "env: {rewards: [math], tools: ['t.py:add', 'math:sqrt']}\n"
        "data: {mixture: [{name: a, train: 'parts/*', validation: v.csv, rewards: ['r.py:f']}, {name: b, train: o/n}]}"
    )
    first, second = recipe.data.mixture
    assert (first.train, first.validation, second.train) == (f"{tmp_path}/parts/*", f"{tmp_path}/v.csv", "o/n")
    assert first.rewards[0].function == f"{tmp_path}/r.py:f"
    assert recipe.env.tools == (f"{tmp_path}/t.py:add", "math:sqrt")
    game = load("defaults: quickstart\ngrpo: {max_rollout_turns: 2}\nenv: {environment: 'g.py:Game'}")
    assert game.env.environment == f"{tmp_path}/g.py:Game"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a{n}: &a{n} [*a{m}, *a{m}]", r"line \d+: .*expands past the limit"),
        ("a{n}: &a{n} {{<<: [*a{m}, *a{m}]}}", r"line \d+: .*expands past the limit"),
        ("a{n}: ${{extra.a{m}}}${{extra.a{m}}}", r"extra.a\d+: expands past the limit"),
        ("a{n}: ['${{..a{m}}}', '${{..a{m}}}']", r"extra.a\d+.\d: expands past the limit"),
        ("a{n}: " + "[" * 60 + "]" * 60, "line 6: .*nested deeper than the limit"),
    ],
    ids=["aliases", "merges", "text", "lists", "nesting"],
)
def test_a_recipe_that_expands_without_end_is_refused(load, line, message):
    lines = "".join(f"  {line.format(n=n, m=n - 1)}\n" for n in range(1, 40))
    with pytest.raises(BadInput, match=message):
        load(f"{MINIMAL}extra:\n  a0: &a0 {{x: y}}\n{lines}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "policy.model_name is not set"),
        ("- a\n- b", "a recipe is a map"),
        ("42", "my recipe.yaml"),
        ("grpo:\n\tseed: 1", "line 2: .*Indent with spaces"),
        ("grpo:\n  seed:\xa01\n  max_num_steps: 2", "line 3: .*no-break spaces"),
        (MINIMAL + "grpo: {seed: [\n", r"my recipe.yaml, line \d: is not valid YAML"),
        (MINIMAL + "data: {train: b.jsonl}", "line 4: .*duplicate key data"),
        (MINIMAL + "grpo: {max_num_steps: 0}", "my recipe.yaml: grpo.max_num_steps: .*greater than or equal to 1"),
        (MINIMAL + "grpo: {max_num_steps: yes}", "grpo.max_num_steps: should be a number"),
        (MINIMAL + "loss_fn: {ratio_clip_max: .nan}", "loss_fn.ratio_clip_max"),
        (MINIMAL + "grpo: {seed: '${no.such}'}", "grpo.seed: .*no.such"),
        (MINIMAL + "grpo: {seed: '${grpo.seed}'}", "grpo.seed"),
        (MINIMAL + "defaults: my recipe.yaml", "goes in a circle"),
        (MINIMAL + "defaults: gone.yaml", "defaults: there is no recipe file .*gone.yaml"),
        (MINIMAL + "checkpointing: {checkpoint_must_save_by: 1:00:00}", "DD:HH:MM:SS"),
    ],
)
def test_a_bad_recipe_names_its_file_and_key(load, text, message):
    with pytest.raises(BadInput, match=message):
        load(text)


@pytest.mark.parametrize(
    "override",
    [
        "policy.parallel.pipeline=2",
        "loss_fn.truncated_importance_sampling_ratio=2",
        "data_plane.backend=redis",
        "policy.train_global_batch_size=5",
        "policy.train_mb_tokens=100",
        "checkpointing.metric_name=validation/acuracy",
        "schedule.cron=0 25 * * *",
        "schedule.timezone=Europe/Atlantis",
        "logger.mlflow.promote_to=latest",
        "extra.x=!!int a",
    ],
)
def test_a_setting_that_could_not_be_honoured_is_refused(override):
    with pytest.raises(BadInput, match=override.partition("=")[0]):
        load_recipe("quickstart", [override])


def test_secrets_are_masked_and_ordinary_settings_are_not():
    settings = {"api_key": "s", "HF_TOKEN": "s", "judge": ["https://me:s@host/v1?token=s&x=1"], "stop_token": "</s>"}
    masked = {"api_key": "***", "HF_TOKEN": "***", "judge": ["https://***@host/v1?token=***&x=1"], "stop_token": "</s>"}
    assert redact(settings) == masked
    assert set(redact({"x-api-key": "s", "judge_token": "s", "password": 1234}).values()) == {"***"}
    assert is_masked(masked) and is_masked(masked["judge"])
    assert not is_masked(settings) and not is_masked({"rule": "***"})
    prompt = "Look it up at https://example.test/find?key=WORD"
    assert load_recipe("gsm8k", [f"data.system_prompt={prompt}"]).public()["data"]["system_prompt"] == prompt
    assert load_recipe("gsm8k").public() == load_recipe("gsm8k").model_dump(mode="json")
