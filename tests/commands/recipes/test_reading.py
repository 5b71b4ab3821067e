import sys

import pytest

from armillary.commands.fit import FitSOM
from armillary.commands.recipes.recipe import COMMANDS, read_recipe
from command_line import refusal
from processes import ROOT

RECIPE = """
[steps.sky]
command = "simulate"
rows = 2_000
output = "out/sky.zarr"

[steps.map]
command = "fit som"
catalogue = "out/sky.zarr"
features = "mag_*"
max-iter = 5
grid = "4x6"
output = "out/map.zarr"
"""


@pytest.fixture
def recipe(tmp_path):
    path = tmp_path / "recipe.toml"
    path.write_text(RECIPE)
    return path


def test_keys_are_the_options_and_paths_start_beside_the_recipe(recipe):
    assert read_recipe(recipe)["map"] == FitSOM(
        catalogue=str(recipe.parent / "out/sky.zarr"),
        features=["mag_*"],
        max_iter=5,
        grid="4x6",
        output=str(recipe.parent / "out/map.zarr"),
    )


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + RECIPE.replace("\n", "\r\n"),
        RECIPE.replace("max-iter", "max_iter"),
        RECIPE.replace('"mag_*"', '["mag_*"]'),
        RECIPE.replace("2_000", "2e3"),
        RECIPE.replace("= 5", '= "5"'),
    ],
)
def test_other_spellings_mean_the_same(recipe, saved):
    clean = read_recipe(recipe)
    recipe.write_bytes(saved.encode())
    assert read_recipe(recipe) == clean


def test_the_command_line_changes_settings_folder_and_cluster(recipe):
    recipe.write_text("on = 4\n" + RECIPE + "on = 2\n")
    assert [step.on for step in read_recipe(recipe).values()] == ["4", "2"]
    changes = ["map.grid=8x8", "sky.rows=10", 'map.features=["mag_B", "mag_V"]']
    sky, som = read_recipe(recipe, "/elsewhere", changes, on="3").values()
    assert (sky.rows, sky.on, som.on) == (10, "3", "3")
    assert (som.grid, som.features) == ("8x8", ["mag_B", "mag_V"])
    assert som.output == "/elsewhere/out/map.zarr"


def test_a_login_node_needs_no_gpu_of_its_own(recipe, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    queue = recipe.with_name("queue.toml")
    queue.write_bytes((ROOT / "cluster-config/slurm-gpu.toml").read_bytes())
    on, on_gpus = 'on = "queue.toml"\n', RECIPE + "gpu = true\n"
    for text, given in [(on + on_gpus, None), (on_gpus + on, None), (on_gpus, str(queue))]:
        recipe.write_text(text)
        assert read_recipe(recipe, on=given)["map"].on == str(queue)
    assert "needs CuPy" in refusal(f"run {recipe}")


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("max-iter", "max-iters", "steps.map.max-iters is not a setting. Did you mean max-iter?"),
        ("= 5", '= "many"', "steps.map.max-iter is 'many'"),
        ("= 5", "= true", "steps.map.max-iter is True"),
        ("= 5", "= 0", "steps.map.max-iter is 0"),
        ('"4x6"', '"4 by 6"', "steps.map.grid is '4 by 6'"),
        ('"fit som"', '"fit sum"', "steps.map.command is 'fit sum'. Did you mean fit som?"),
        ('command = "fit som"', "", "steps.map.command is missing"),
        ('"fit som"', '"explore"', "steps.map.command is 'explore'"),
        ('catalogue = "out/sky.zarr"', "", "steps.map.catalogue is missing"),
        ('catalogue = "out/sky', 'catalogue = "out/skies', "steps.map.catalogue: "),
        ('catalogue = "out/sky', 'catalogue = "out/map', "which does not precede it"),
        ('output = "out/map.zarr"', "", "steps.map.output is missing"),
        ('"out/map.zarr"', '"out/../out/sky.zarr"', "also the output of steps.sky"),
        ('"out/map.zarr"', '"out/sky.zarr/map.zarr"', "lies inside the output of steps.sky"),
        ('"out/map.zarr"', '"out/sky.zarr.provenance.json"', "also the record of steps.sky"),
        ('"out/map.zarr"', '"recipe.toml"', "steps.map.output is also the recipe"),
        ("max-iter = 5", 'limit = "mag_*"', "steps.map.limit"),
        ("max-iter = 5", 'where = "mag_I <"', "steps.map.where is wrong"),
        ("max-iter = 5", "sigma-end = -1", "steps.map.sigma-end is -1"),
        ("max-iter = 5", 'on = "absent.toml"', "steps.map.on"),
        ("max-iter = 5", "dry-run = true", "steps.map.dry-run"),
        ("max-iter = 5", "max-iter = 5\nmax_iter = 6", "a key twice"),
        ("[steps.map]", "[step.map]", "step is not a setting. Did you mean steps?"),
        ("[steps.map]", "[[steps.map]]", "steps.map should be a table"),
        ('"4x6"', "4x6", "line 12"),
        ("= 5", "= " + "[" * 5000 + "]" * 5000, "nests its values"),
    ],
    ids=lambda text: text[:24],
)
def test_a_fault_is_named_by_its_key_before_anything_runs(recipe, right, wrong, message):
    recipe.write_text(RECIPE.replace(right, wrong))
    said = refusal(f"run {recipe}")
    assert message in said
    assert str(recipe) in said
    assert list(recipe.parent.iterdir()) == [recipe]


@pytest.mark.parametrize(("command", "key"), [("export", "source"), ("report", "placed")])
def test_a_last_step_with_an_unknown_format_stops_the_first(recipe, command, key):
    last = f'[steps.last]\ncommand = "{command}"\n{key} = "out/sky.zarr"\noutput = "sky.xlsx"'
    recipe.write_text(RECIPE + last)
    assert "steps.last.output" in refusal(f"run {recipe}")
    assert list(recipe.parent.iterdir()) == [recipe]


def test_faults_in_several_steps_are_reported_together(recipe):
    recipe.write_text(RECIPE.replace("rows", "rose").replace("grid", "gird"))
    assert len(refusal(f"run {recipe}").splitlines()) == 2


def test_the_manual_names_every_command_of_a_recipe():
    manual = (ROOT / "docs/recipes.md").read_text()
    assert not [command for command in COMMANDS if f"`{command.split()[0]}" not in manual]
