"""References give what OmegaConf gives, and those that expand without end are refused."""

import pytest
import yaml
from omegaconf import OmegaConf
from omegaconf.grammar_visitor import GrammarVisitor

from stepwell.configs import interpolations
from stepwell.configs.loader import load_recipe
from stepwell.configs.nemo.reader import read
from stepwell.errors import BadInput

MINIMAL = {"policy": {"model_name": "m"}, "data": {"train": "ages"}, "env": {"rewards": ["math"]}, "grpo": {"seed": 1}}
both_readers = pytest.mark.parametrize("reader", [load_recipe, read], ids=["recipe", "convert"])


@pytest.fixture
def recipe(tmp_path):
    def recipe(**extra):
        (tmp_path / "r.yaml").write_text(yaml.safe_dump(MINIMAL | {"extra": extra}, sort_keys=False))
        return tmp_path / "r.yaml"

    return recipe


def test_references_give_what_omegaconf_gives():
    settings = {
        "size": "small",
        "rates": {"small": 1e-6, "large": [1, "${size}"]},
        "computed": "${rates.${size}}",
        "copy": "${rates}",
        "through": "${copy.large[1]} and ${rates.large.0}",
        "relative": {"a": ["${..b}"], "b": None},
        "escaped": ["\\${size}", "\\\\${size}", "\\???"],
        "resolvers": ["${oc.env:NOT_SET_HERE,${size}}", "${oc.select:gone,3}", "${oc.dict.values:rates}"],
    }
    expected = OmegaConf.to_container(OmegaConf.create(settings), resolve=True)
    assert interpolations.resolve(settings, "") == (expected, {})


@both_readers
@pytest.mark.parametrize("top_first", [False, True])
@pytest.mark.parametrize(
    "doubled",
    [
        lambda name: f"${{${{extra.section}}.{name}}}" * 2,
        lambda name: [f"${{${{extra.section}}.{name}}}"] * 2,
        lambda name: f"${{oc.select:'extra.{name}'}}" * 2,
        lambda name: f"x\\\\${{extra.{name}}}" * 2,
    ],
    ids=["computed keys", "lists", "resolvers", "backslashes"],
)
def test_references_that_double_are_refused_however_they_are_spelled(recipe, monkeypatch, reader, top_first, doubled):
    monkeypatch.setattr(interpolations, "MAX_REFERENCES", 200)
    unmetered, levels = GrammarVisitor.visitInterpolation, sorted(range(1, 16), reverse=top_first)
    with pytest.raises(BadInput, match=r"r\.yaml: extra\.a\d+[.\d]*: expands past the limit"):
        reader(recipe(section="extra", a0="x", **{f"a{n}": doubled(f"a{n - 1}") for n in levels}))
    assert GrammarVisitor.visitInterpolation is unmetered


@both_readers
@pytest.mark.parametrize("large", ["x" * 100_000, [0] * 500], ids=["text", "list"])
def test_a_few_references_to_a_large_value_are_refused(recipe, reader, large):
    with pytest.raises(BadInput, match=r"extra\.many: expands past the limit of 20,000 values or 4 MiB"):
        reader(recipe(name="large", large=large, many="${extra.${extra.name}}" * 100))


@both_readers
def test_references_inside_each_other_are_refused_past_a_depth(recipe, reader):
    with pytest.raises(BadInput, match="nested deeper than the limit"):
        reader(recipe(a="${" * 600 + "a" + "}" * 600))


def test_convert_computes_only_with_numbers_of_a_sane_size(recipe):
    _, values, unresolved = read(
        recipe(text="${mul:ab,3}", items=["${mul:[1],3}"], huge="${mul:1e200,2}", fine="${mul:${grpo.seed},3}")
    )
    assert values["extra.fine"] == 3 and set(unresolved) == {"extra.text", "extra.items", "extra.huge"}


def test_convert_refuses_defaults_that_double(recipe, tmp_path):
    recipe().rename(tmp_path / "0.yaml")
    for n in range(1, 30):
        (tmp_path / f"{n}.yaml").write_text(f"defaults: [{n - 1}.yaml, {n - 1}.yaml]")
    with pytest.raises(BadInput, match=r"29\.yaml: `defaults:` expands past the limit of 100 files"):
        read(tmp_path / "29.yaml")
