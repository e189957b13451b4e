"""Whatever transformers can load, we can. It is the reference, on a hub of our own and with a cache of its own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from stepwell.configs.policy import PolicyConfig
from stepwell.dataplane.capacity import node_capacity
from stepwell.errors import BadInput
from stepwell.flows.inputs import find_model
from stepwell.records.tracking.artifacts import local_path
from stepwell.workers.models.hub import fetch_snapshot
from stepwell.workers.models.source import check_unchanged, model_folder, resolve_model
from tests.hub import NAME, UNKNOWN_COMMIT, client_process, in_client, load, serving
from tests.inprocess import train
from tests.project import mlflow_of
from tests.tiny import CHAT_TEMPLATE, EOS, TURN, save_tiny_model, tiny_tokenizer

TEMPLATES = {"default": CHAT_TEMPLATE, "tool_use": "Tools: " + CHAT_TEMPLATE, "rag": "Documents: " + CHAT_TEMPLATE}
UNNEEDED = ("consolidated.safetensors", "pytorch_model.bin", "onnx/model.onnx", "original/params.json")


@pytest.fixture(scope="module")
def server():
    with serving() as hub, client_process(hub) as hub.client:
        yield hub


@pytest.fixture
def hub(server):
    server.reset()
    yield server
    assert server.shown == server.quirks


class Machine:
    """Has a cache, at first empty."""

    def __init__(self, hub, cache):
        self.client, self.cache = hub.client, cache
        self.settings = {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": False}

    def run(self, function, *args):
        return self.client.submit(in_client, self.settings, function, *args).result()

    def resolve(self, revision=None, pinned=None, name=NAME):
        return self.run(
            resolve_model, PolicyConfig(model_name=name, revision=revision), pinned, None, self.cache / "merged"
        )


@pytest.fixture
def ours(hub, tmp_path):
    return Machine(hub, tmp_path / "ours")


@pytest.fixture
def theirs(hub, tmp_path):
    return Machine(hub, tmp_path / "theirs")


@pytest.fixture
def repo(tmp_path, tiny_model):
    folder = shutil.copytree(tiny_model, tmp_path / "repo")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, TURN]}))
    (folder / "eval_results.json").write_text("{}")
    return folder


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("newer"), seed=1)


def add_templates(folder):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATES
    tokenizer.save_pretrained(folder)


def shard(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.save_pretrained(folder / "sharded", max_shard_size="40KB")
    (folder / "model.safetensors").unlink()
    for file in folder.glob("sharded/model*"):
        file.rename(folder / file.name)
    assert len(list(folder.glob("model-*"))) > 1


def pickle_weights(folder):
    for file in folder.glob("model*.safetensors"):
        torch.save(load_file(file), folder / f"pytorch_{file.stem}.bin")
        file.unlink()
    if (index := folder / "model.safetensors.index.json").exists():
        text = index.read_text().replace('"model-', '"pytorch_model-').replace(".safetensors", ".bin")
        index.rename(folder / "pytorch_model.bin.index.json").write_text(text)


def rename_weights(folder):
    (folder / "model.safetensors").rename(folder / "other.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": "other.safetensors"}))


def split_vocabulary(folder):
    """As GPT-2 was published."""
    tiny_tokenizer().backend_tokenizer.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))


def tokenize_bytes(folder):
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "ByT5Tokenizer"}))


@pytest.mark.parametrize(
    "quirks",
    [
        [],
        ["API is out of step"],
        ["has no API"],
        ["lists nothing", "sends bare errors"],
        ["lists other files"],
        ["has no API", "knows only branches"],
        ["has no API", "knows only branches", "sends bare errors"],
    ],
    ids=lambda quirks: ", ".join(quirks) or "the hub itself",
)
def test_an_empty_cache_is_filled_through_any_mirror_and_then_does_offline(hub, repo, ours, theirs, quirks):
    commit, hub.quirks = hub.push(repo), set(quirks)
    expected, model = theirs.run(load, NAME), ours.resolve()
    assert (model.revision, load(model.folder)) == (commit, expected)
    node = Machine(hub, ours.cache.with_name("node"))
    assert load(node.run(model_folder, model.model_copy(update={"folder": "/gone"}))) == expected

    hub.requests.clear()
    for machine in (ours, theirs):
        machine.settings["HF_HUB_OFFLINE"] = True
        assert machine.run(load, NAME) == expected == load(machine.resolve().folder)
    assert hub.requests == []


@pytest.mark.parametrize(
    "changes",
    [
        *([change] for change in (add_templates, shard, pickle_weights, rename_weights)),
        *([change] for change in (split_vocabulary, tokenize_bytes)),
        [shard, pickle_weights],
    ],
    ids=lambda changes: ", ".join(change.__name__ for change in changes),
)
def test_each_layout_of_a_repository_loads_as_in_transformers(hub, repo, ours, theirs, changes):
    for change in changes:
        change(repo)
    hub.push(repo)
    expected = theirs.run(load, NAME)
    assert load(ours.resolve().folder) == expected == load(repo)
    theirs.settings["HF_HUB_OFFLINE"] = True
    assert load(theirs.resolve().folder) == expected


def test_only_the_weights_that_transformers_loads_are_fetched_and_only_once(hub, repo, ours, theirs):
    shard(repo)
    for name in UNNEEDED:
        (repo / name).parent.mkdir(exist_ok=True)
        (repo / name).write_text("large")
    hub.push(repo)
    theirs.run(load, NAME)
    needed, hub.sent = hub.sent, []
    assert ours.resolve() == ours.resolve()
    assert sorted(hub.sent) == sorted([*needed, "eval_results.json"])


@pytest.mark.parametrize("trouble", ["is down", "hangs up", "hangs", "is gated"])
def test_a_cache_that_transformers_filled_does_while_the_hub(hub, repo, ours, trouble):
    hub.push(repo)
    expected = ours.run(load, NAME)
    hub.quirks, ours.settings["HF_HUB_ETAG_TIMEOUT"] = {trouble}, 0.5
    assert load(ours.resolve().folder) == expected


def test_offline_a_listed_file_that_was_never_fetched_is_not_missed(hub, repo, ours):
    shard(repo)  # for which transformers caches the listing
    hub.push(repo)
    expected, ours.settings["HF_HUB_OFFLINE"] = ours.run(load, NAME), True
    folder = Path(ours.resolve().folder)
    assert list(ours.cache.rglob("trees/*.json")) and not (folder / "eval_results.json").exists()
    assert load(folder) == expected


@pytest.mark.parametrize("lost", ["tokenizer.json", "additional_chat_templates/rag.jinja", "model.safetensors"])
def test_a_cache_that_holds_part_of_the_model_is_completed(hub, repo, ours, lost):
    add_templates(repo)
    hub.push(repo)
    Path(ours.resolve().folder, lost).unlink()
    assert load(ours.resolve().folder) == load(repo)


@pytest.mark.parametrize("file", ["chat_template.jinja", "model.safetensors"])
def test_a_download_that_failed_midway_is_never_taken_for_the_model(hub, repo, ours, file):
    torch.save({}, repo / "pytorch_model.bin")
    hub.push(repo)
    hub.quirks = {f"fails on {file}"}
    with pytest.raises(BadInput, match=f"500 .*{file}"):
        ours.resolve()
    ours.settings["HF_HUB_OFFLINE"] = True
    with pytest.raises(BadInput, match="HF_HUB_OFFLINE"):
        ours.resolve()
    hub.quirks, hub.shown, ours.settings["HF_HUB_OFFLINE"] = set(), set(), False
    assert load(ours.resolve().folder) == load(repo)


def test_a_worker_completes_the_folder_that_another_has_begun_to_fetch(hub, repo, ours):
    hub.push(repo)
    model = ours.resolve()
    Path(model.folder, "model.safetensors").unlink()
    assert load(ours.run(model_folder, model)) == load(repo)


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/3", "a commit", "the API's commit"])
def test_a_revision_is_pinned_to_the_commit_of_its_files(hub, repo, newer, ours, theirs, revision):
    hub.push(newer)
    commit = hub.push(repo, "main" if revision == "the API's commit" else revision)
    if revision == "the API's commit":
        hub.quirks = {"API is out of step"}
    revision = {"a commit": commit, "the API's commit": UNKNOWN_COMMIT}.get(revision, revision)
    model = ours.resolve(revision)
    assert (model.revision, load(model.folder)) == (commit, theirs.run(load, NAME, revision))
    ours.settings["HF_HUB_OFFLINE"] = True
    assert ours.resolve(revision) == model


def test_a_run_keeps_its_commit_when_the_hub_moves_on(hub, repo, newer, ours, theirs):
    hub.push(repo)
    model, latest = ours.resolve(), hub.push(newer)
    assert ours.resolve().revision == latest
    hub.requests.clear()
    assert ours.resolve(pinned=model) == model and hub.requests == []
    assert load(theirs.resolve(pinned=model).folder) == load(repo)


@pytest.mark.parametrize("quirk", ["answers any commit with main", "knows only branches"])
def test_a_mirror_that_has_dropped_a_runs_commit_cannot_pass_another_off_for_it(hub, repo, newer, ours, theirs, quirk):
    hub.push(repo)
    model, latest, hub.quirks = ours.resolve(), hub.push(newer), {quirk}
    assert ours.resolve(pinned=model) == model
    message = f"began with commit {model.revision} .* only commit {latest}.\nSet HF_HOME"
    with pytest.raises(BadInput, match=message):
        theirs.resolve(pinned=model)
    with pytest.raises(BadInput, match=message):
        theirs.run(model_folder, model.model_copy(update={"folder": "/gone"}))


def test_the_files_of_two_commits_are_never_mixed(hub, repo, newer, ours, theirs):
    commit, latest, hub.quirks = hub.push(repo), hub.push(newer, "next"), {"moves on midway"}
    assert load(ours.resolve().folder) == load(repo)
    hub.refs["main"], hub.quirks = commit, {"moves on midway", "answers any commit with main"}
    with pytest.raises(BadInput, match="of another commit"):
        theirs.resolve()
    assert theirs.resolve().revision == latest


@pytest.mark.parametrize(
    ("asked", "quirks", "lost", "message"),
    [
        ({"name": "team/other"}, [], None, "Repository Not Found"),
        ({"revision": "v9"}, [], None, "(?s)Revision Not Found.*policy.revision"),
        ({"revision": "v9"}, ["sends bare errors"], None, "404 .*v9/config.json"),
        ({}, ["is gated"], None, "(?s)gated repo.*HF_TOKEN"),
        ({}, ["is down"], None, "503"),
        ({}, [], "config.json", "has no config.json"),
        ({}, [], "model.safetensors", "has no model.safetensors or pytorch_model.bin"),
    ],
)
def test_what_the_hub_cannot_supply_is_refused_with_the_cause(hub, repo, ours, asked, quirks, lost, message):
    if lost:
        (repo / lost).unlink()
    hub.push(repo)
    hub.quirks = set(quirks)
    with pytest.raises(BadInput, match=message):
        ours.resolve(**asked)


def test_the_command_line_follows_the_hubs_variables(hub, repo, project):
    commit, hub.quirks = hub.push(repo), {"API is out of step"}
    project.env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(project.folder / "cache"), "HF_HUB_OFFLINE": "0"}
    project.env["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1"
    expected = Machine(hub, project.folder / "other").run(load, NAME)
    assert f"(revision {commit[:12]})" in project.cli("check", "recipe.yaml", f"policy.model_name={NAME}")
    assert load(next(project.folder.glob(f"cache/*/snapshots/{commit}"))) == expected


def test_a_new_process_finds_a_runs_commit_in_the_cache(hub, repo, ours):
    hub.push(repo)
    model = ours.resolve()
    code = f"from stepwell.workers.models import hub; print(hub.fetch_snapshot({NAME!r}, None, {model.revision!r}))"
    env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(ours.cache), "HF_HUB_OFFLINE": "1"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip() == model.folder


def test_a_run_goes_on_from_its_own_copy_of_a_model_that_the_hub_no_longer_supplies(
    hub, repo, ours, project, prefect, monkeypatch
):
    hub.push(repo)
    ours.resolve()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(ours.cache))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    train(project.recipe(f"policy.model_name={NAME}", "grpo.max_num_steps=1"), project.run_dir)
    shutil.rmtree(ours.cache)
    runtime = train(project.recipe(f"policy.model_name={NAME}", "grpo.max_num_steps=2"), project.run_dir)
    first, second = project.journal.commits
    assert "so the copy in" in runtime.warnings[0] and first.fingerprint != second.fingerprint


@pytest.mark.parametrize("layout", [pickle_weights, rename_weights])
def test_a_fetched_model_trains_and_is_exported_with_its_templates(hub, repo, ours, project, prefect, layout):
    add_templates(repo)
    layout(repo)
    hub.push(repo)
    train(project.recipe(f"policy.model_name={ours.resolve().folder}", "grpo.max_num_steps=1"), project.run_dir)
    assert AutoTokenizer.from_pretrained(project.journal.model).chat_template == TEMPLATES
    trained, start = load(project.journal.model), load(repo)
    assert trained[0] != start[0] and trained[1:] == start[1:]
    assert load(project.journal.starting_model) == start

    client, run_id = mlflow_of(project.journal)
    (version,) = client.search_model_versions(f"run_id = '{run_id}'")
    registered = find_model(project.recipe(f"policy.model_name=models:/{version.name}/{version.version}"))
    for folder in (registered.folder, local_path(version.source) / "components/tokenizer"):
        assert AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATES


@pytest.mark.parametrize("quirks", [[], ["sends bare errors"]])
def test_an_adapter_is_fetched_and_then_does_offline(hub, tmp_path, tiny_model, ours, quirks):
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), LoraConfig(task_type="CAUSAL_LM"))
    adapted.save_pretrained(tmp_path / "adapter")
    hub.push(tmp_path / "adapter")
    hub.quirks.update(quirks)
    folder = ours.run(fetch_snapshot, NAME, None)
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        assert (folder / name).read_bytes() == (tmp_path / "adapter" / name).read_bytes()
    ours.settings["HF_HUB_OFFLINE"] = True
    assert ours.run(fetch_snapshot, NAME, None) == folder


def test_the_store_has_room_for_pickled_weights(repo, project):
    room = node_capacity(project.recipe(), repo, 1, 0)
    pickle_weights(repo)
    assert node_capacity(project.recipe(), repo, 1, 0) >= room


def local(folder):
    return resolve_model(PolicyConfig(model_name=str(folder)), None, None, None)


def test_a_folders_digest_covers_pickled_weights_only_where_they_are_the_ones_loaded(repo):
    model = local(repo)
    torch.save({}, repo / "pytorch_model.bin")
    check_unchanged(model)
    pickle_weights(repo)
    model = local(repo)
    torch.save({}, repo / "pytorch_model.bin")
    with pytest.raises(BadInput, match="has changed"):
        check_unchanged(model)


def test_a_folder_that_is_gone_or_lacks_a_file_is_refused_with_the_remedy(repo):
    shard(repo)
    model, first = local(repo), min(repo.glob("model-*"))
    first.unlink()
    with pytest.raises(BadInput, match=f"has no {first.name}"):
        local(repo)
    (repo / "model.safetensors.index.json").write_text('{"weight_')
    with pytest.raises(BadInput, match=r"index\.json is damaged"):
        local(repo)
    shutil.rmtree(repo)
    for look in (lambda: local(repo), lambda: model_folder(model)):
        with pytest.raises(BadInput, match=r"policy\.model_name=FOLDER"):
            look()
