"""Any recipe, cluster file, record, gene set or sample sheet gives a result or a message."""

import json
from dataclasses import fields

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from armillary.analysis.enrichment import memberships
from armillary.analysis.series.design import experiments_of
from armillary.commands.recipes.recipe import COMMANDS, read_recipe
from armillary.commands.recipes.records import record_path
from armillary.commands.recipes.runner import plan, run_steps
from armillary.parallel import cluster_config
from mutations import NUMBERS, WORDS, examples, mutated, result_or_refusal
from processes import ROOT

RECIPE = """on = 2
[steps.sky]
command = "simulate"
rows = 20
output = "sky.zarr"
[steps.map]
command = "fit gtm"
catalogue = "sky.zarr"
features = ["mag_B - mag_V", "mag_*"]
errors = "mag_*=magerr_*"
grid = "4x6"
output = "map.zarr"
"""
GENES = xr.Dataset({name: ("row", np.ones(2)) for name in "abcd"})
ODD_PATHS = ["~nobody-here/x", "a\0b", "x" * 300, ".", "*", "[", "**", "a/**b", "x.toml"]
TEXTS = WORDS | st.sampled_from([*ODD_PATHS, "1x1", "0x5", "a=b", "=", "1,2", "a=1", "a<", "2:1"])
SCALARS = TEXTS.map(json.dumps) | st.sampled_from([*NUMBERS, "true", "2020-01-01", "{}", "1.5"])
VALUES = SCALARS | st.lists(SCALARS, max_size=2).map(", ".join).map("[{}]".format)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damage")

    def save(name, text):
        (folder / name).write_bytes(text.encode())
        return folder / name

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(folder))  # "~" must not lead out of the test's own files
        yield save


def check_recipe(path, changes=()):
    before = set(path.parent.iterdir())
    with result_or_refusal():
        steps = read_recipe(path, changes=changes)
        assert plan(steps).keys() == steps.keys()
    assert set(path.parent.iterdir()) == before


@examples(1)
@given(mutated(RECIPE, TEXTS))
def test_a_damaged_recipe(saved, text):
    check_recipe(saved("recipe.toml", text))


@examples(3)
@given(st.sampled_from(list(COMMANDS)), st.data())
def test_any_value_for_any_option(saved, command, data):
    kind, table = COMMANDS[command], saved("table.csv", "x\n1\n")
    inputs = [name for name, spec in kind.options().items() if spec.positional]
    output = {"export": "out.csv", "report": "out.html"}.get(command, "out.zarr")
    settings = {"command": command, "output": output} | dict.fromkeys(inputs, table.name)
    text = "".join(f"steps.one.{key} = {json.dumps(value)}\n" for key, value in settings.items())
    key = data.draw(st.randoms(use_true_random=True)).choice(fields(kind)).name
    check_recipe(saved("recipe.toml", text), [f"one.{key}={data.draw(VALUES)}"])


@pytest.mark.parametrize("value", ["[" * 5000, "9" * 5000, *map(json.dumps, ODD_PATHS)], ids=len)
@pytest.mark.parametrize("key", ["sky.output", "sky.on", "map.catalogue", "map.basis"])
def test_odd_values_from_the_command_line(saved, key, value):
    check_recipe(saved("recipe.toml", RECIPE), [f"{key}={value}"])


def test_the_longest_recipe_is_planned_quickly(saved):
    step = 'steps.s{0} = {{command = "ingest", sources = "{1}.csv", output = "{0}.csv"}}\n'
    saved("0.csv", "x\n1\n")
    check_recipe(saved("long.toml", "".join(step.format(n + 1, n) for n in range(1000))))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A recipe that has run, with the text of its record."""
    recipe = tmp_path_factory.mktemp("finished") / "recipe.toml"
    recipe.write_text('steps.sky = {command = "simulate", rows = 20, output = "sky.zarr"}')
    run_steps(steps := read_recipe(recipe))
    return recipe, record_path(steps["sky"]), record_path(steps["sky"]).read_text()


@examples(1)
@given(st.data())
def test_a_damaged_record(finished, data):
    recipe, path, record = finished
    path.write_text(data.draw(mutated(record) | st.sampled_from(["[1]", "1", "[" * 5000])))
    check_recipe(recipe)


CLUSTERS = {path.name: path.read_text() for path in (ROOT / "cluster-config").glob("*.toml")}
CLUSTERS["scheduler.json"] = '{"address": "tcp://127.0.0.1:8786"}'


@examples(2)
@given(st.sampled_from(sorted(CLUSTERS)), st.data())
def test_a_damaged_cluster_file(saved, name, data):
    """It is only read: nothing is started, and no address is called."""
    bare = "".join(line for line in CLUSTERS[name].splitlines(True) if line[0] not in "#\n")
    path = saved(name, data.draw(mutated(bare)))
    with result_or_refusal():
        cluster = cluster_config.resolve(path)
        assert cluster == path or 1 <= cluster.workers <= cluster_config.MAX_WORKERS


@examples(1)
@given(
    st.sampled_from(
        [("sets.gmt", "set{0}\tabout\tG{0}\tG9\n"), ("slim.tab", "G{0}\tg\ts\tP\tset{0}\tGO:1\n")]
    ),
    st.data(),
)
def test_damage_to_one_gene_set_never_changes_the_others(saved, layout, data):
    name, line = layout
    text = f"{line.format(1)}{data.draw(mutated(line.format(2)))}\n{line.format(3)}"
    with result_or_refusal():
        pairs = {(term[:4], gene) for term, gene in memberships(saved(name, text)).to_numpy()}
        assert pairs >= {("set1", "G1"), ("set3", "G3")}


@examples(1)
@given(mutated("sample,experiment,time\na,heat,0\nb,heat,10\nc,heat,20\nd,heat,30\n"))
def test_a_damaged_sample_sheet(saved, text):
    with result_or_refusal():
        experiments = experiments_of(GENES, None, saved("sheet.csv", text))
        assert experiments
        for _, columns, times in experiments:
            assert len(set(columns)) == len(times) >= 3
            assert np.isfinite(times).all()
            assert times == sorted(times)


def test_a_sheet_may_leave_its_one_experiment_unnamed(saved):
    sheet = saved("sheet.csv", "sample,experiment,time\na,,0\nb,,1\nc,,2\n")
    assert experiments_of(GENES, None, sheet)[0].name == "series"
