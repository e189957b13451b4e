"""The settings that name an agent or an MCP server: their paths, secrets, identity and code."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from stepwell.configs.loader import load_recipe, override_recipe, recipe_from
from stepwell.configs.secrets import is_masked, redact_overrides
from stepwell.environments.commands import resolve_command
from stepwell.errors import BadInput
from stepwell.records.identity import differences, recipe_of
from stepwell.records.journal import Journal
from stepwell.records.moved import refuse_moved_files
from stepwell.records.schema import Inputs, ModelInfo, Start
from stepwell.workers.actors.user_code import code_digest, gather_code, named_code, with_local_code

INPUTS = Inputs(model=ModelInfo(name="", revision="", folder=""), data={}, reward_code={})
FILES = {
    "agent.py": "import helper\nfrom library.parts import WORD\nprint(helper.WORD, WORD)",
    "helper.py": "WORD = 'one'",
    "library/__init__.py": "",
    "library/parts.py": "WORD = 'two'",
    "my_agent/__main__.py": "import agent",
    "run/notes.txt": "",
    "settings.json": "{}",
    "unused.py": "",
}
ENVS = [
    "agent: 'agent.py:run'",
    "agent_command: [python, agent.py, settings.json, /v1]",
    "agent_command: python -m my_agent",
    "mcp_servers: {files: {command: [python, agent.py]}}",
]


@pytest.fixture
def project(tmp_path):
    for name, text in FILES.items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(text)
    return tmp_path / "project"


def load(project, env, *overrides):
    (project / "recipe.yaml").write_text(
        "policy: {model_name: a/b}\ndata: {train: rows.jsonl}\ngrpo: {max_rollout_turns: 2}\n"
        f"env:\n  rewards: [math]\n  {env}"
    )
    return load_recipe(project / "recipe.yaml", overrides)


def start_of(recipe):
    return Start(recipe=recipe.public(), inputs=INPUTS, versions={})


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("[python, agent.py, --port, 8080, yes, 1.10]", "python @/agent.py --port 8080 yes 1.10"),
        ("[uv, run, --project, ., run/notes.txt, out.txt, a/b]", "uv run --project @ @/run/notes.txt out.txt a/b"),
        ("[python, -m, my_agent]", "python -m my_agent"),
        ("[bin/serve, settings.json]", "@/bin/serve @/settings.json"),
        ("python agent.py --say 'a b'", "python @/agent.py --say 'a b'"),
    ],
)
def test_the_paths_in_a_command_start_at_the_recipe_and_other_words_stay(project, typed, meant):
    words = tuple(shlex.split(meant.replace("@", str(project))))
    recipe = load(project, f"agent_command: {typed}")
    assert (recipe.env.agent_command, recipe.env.agent_cwd) == (words, str(project))
    assert override_recipe(recipe, ["grpo.seed=1"]).env == recipe_from(recipe.public()).env == recipe.env
    server = load(project, f"mcp_servers:\n    files:\n      command: {typed}").env.mcp_servers["files"]
    assert (server.command, server.cwd) == (words, str(project))


def test_overrides_reach_one_word_or_variable_and_leave_the_working_folder(project):
    key = "env.mcp_servers.files"
    server = load(project, ENVS[3], f"{key}.command.0=pypy", f"{key}.env.PORT=010").env.mcp_servers["files"]
    assert (server.command, server.cwd, server.env) == (("pypy", f"{project}/agent.py"), str(project), {"PORT": "010"})
    env = load(project, "agent_command: [python, parts.py]\n  agent_cwd: library").env
    assert (env.agent_command[1], env.agent_cwd) == (f"{project}/library/parts.py", f"{project}/library")


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("agent_command: python 'agent.py", "env.agent_command: should have a closing quote"),
        ("agent_command: cd x && python agent.py", r"env.agent_command: .*\[sh, -c, TEXT\]"),
        ("agent_cwd: library", "`agent_cwd` has no effect unless"),
        ("mcp_servers: {a.b: {command: [x]}}", "names of letters, digits"),
        ("mcp_servers: {a: {comand: [x]}}", "Did you mean env.mcp_servers.a.command"),
        ("mcp_servers: {a: {url: 'http://127.0.0.1', cwd: x}}", "`cwd` has no effect unless `command`"),
    ],
)
def test_a_bad_command_is_refused(project, env, message):
    with pytest.raises(BadInput, match=message):
        load(project, env)


def test_a_program_is_found_or_refused(project, monkeypatch):
    assert resolve_command(["sh", "-c", "x"]) == [shutil.which("sh"), "-c", "x"]
    monkeypatch.setenv("PATH", str(project))
    assert resolve_command(["python", "a.py"]) == [sys.executable, "a.py"]
    for words, message in {
        ("nope",): "env.agent_command: there is no program 'nope' on PATH",
        ("python a.py",): "an item of its own",
        (f"{project}/agent.py",): "is not executable",
        ("python", "--token", "***"): "Pass the command again",
    }.items():
        with pytest.raises(BadInput, match=message):
            resolve_command(words)
    with pytest.raises(BadInput, match=r"env\.agent_cwd: there is no folder"):
        resolve_command(["python"], cwd=f"{project}/gone")


@pytest.mark.parametrize("env", ENVS)
def test_a_renamed_project_resumes_with_the_overrides_that_it_is_told(project, env):
    recipe = load(project, env)
    (project / "rows.jsonl").touch()
    digest, start = code_digest(recipe), start_of(recipe)
    refuse_moved_files(recipe, recipe, Journal(project / "runs/one"), "resume")
    renamed = project.rename(project.with_name("renamed"))
    journal = Journal(renamed / "runs/one")
    with pytest.raises(BadInput, match="needs files that have moved") as error:
        refuse_moved_files(recipe, recipe, journal, "resume")
    resumed = override_recipe(recipe_of(start), shlex.split(str(error.value).splitlines()[-1])[1:])
    refuse_moved_files(resumed, recipe, journal, "resume")
    assert resumed.env == load(renamed, env).env
    assert (differences(start, resumed, INPUTS), code_digest(resumed)) == ({}, digest)


def test_other_arguments_make_another_run_and_an_output_file_does_not(project):
    env = "agent_command: [python, agent.py, run/out.log, org/model]"
    start = start_of(load(project, env))
    (project / "run/out.log").touch()
    assert differences(start, load(project, env), INPUTS) == {}
    assert list(differences(start, load(project, env.replace("org", "other")), INPUTS)) == ["env.agent_command"]


@pytest.mark.parametrize(
    "env",
    [
        "mcp_servers: {a: {url: 'http://me:HIDDEN@127.0.0.1/mcp?token=HIDDEN'}}",
        "mcp_servers: {a: {url: 'http://127.0.0.1', headers: {X-Anything: HIDDEN}}}",
        "mcp_servers: {a: {command: [x], env: {STRIPE_KEY: HIDDEN, GH_PAT: HIDDEN, HF_TOKEN: HIDDEN, PATH: /bin}}}",
        "mcp_servers: {a: {command: [x, --header, 'Authorization: Bearer HIDDEN']}}",
        "agent_command: [x, --api-key, HIDDEN, --token=HIDDEN, --max-tokens, 5]",
    ],
)
def test_secrets_are_not_stored_and_do_not_make_another_run(project, env):
    start = start_of(load(project, env))
    stored = json.dumps(start.recipe)
    assert "HIDDEN" not in stored + redact_overrides("env." + env.replace(": ", "=", 1))
    assert is_masked(start.recipe)
    assert all((kept in stored) == (kept in env) for kept in ("/bin", "--max-tokens"))
    assert differences(start, load(project, env.replace("HIDDEN", "renewed")), INPUTS) == {}


@pytest.mark.parametrize("env", ENVS)
def test_the_code_digest_follows_imports_and_nothing_else(project, env):
    recipe = load(project, env)
    digests = [code_digest(recipe)]
    for name in ("unused.py", "written_by_the_agent.py", "run/model.py"):
        (project / name).write_text("x = 1")
    assert code_digest(recipe) == digests[0]
    for name in ("agent.py", "helper.py", "library/parts.py"):
        (project / name).write_text(f"{FILES[name]}\n# changed")
        digests.append(code_digest(recipe))
    assert len(set(digests)) == 4
    assert {"agent.py", "__main__.py"} & {Path(spec.rpartition(":")[0]).name for spec in named_code(recipe)}


@pytest.mark.parametrize("env", ENVS[1:])
def test_a_command_runs_on_a_node_without_the_project(project, env):
    recipe = load(project, env)
    code = gather_code(recipe)
    assert with_local_code(recipe, code) is recipe
    shutil.rmtree(project)
    [command] = with_local_code(recipe, code).env.commands
    assert subprocess.check_output(resolve_command(command.words), cwd=command.cwd, text=True) == "one two\n"
