"""The commands that run other commands: `run`, for a recipe, and `demo`."""

from pathlib import Path

from armillary.commands.base import Command, Workers, argument
from armillary.commands.io import Simulate
from armillary.commands.map import MakeMap
from armillary.commands.view import Serves
from armillary.options.base import option


class Run(Command):
    """Run those steps of a recipe that are out of date."""

    command = "run"

    recipe: str = argument("A TOML file that lists the steps.")
    dry_run: bool = option("Only print which steps would run, and why.", False)
    folder: str | None = option(
        "The folder in which the steps' relative paths start.",
        automatic="the recipe's folder",
        metavar="PATH",
    )
    set: list[str] | None = option(
        "Change one setting of one step for this run.", metavar="STEP.KEY=VALUE"
    )
    overwrite: bool = option("Also replace outputs that the recipe did not write.", False)

    def run(self, workers: Workers) -> str:
        return self.act()  # each step asks for its own workers, and only if it has work

    def act(self) -> str:
        from armillary.commands.recipes.recipe import read_recipe
        from armillary.commands.recipes.runner import plan, run_steps

        steps = read_recipe(Path(self.recipe), self.folder, self.set or [], self.on)
        if self.overwrite:
            steps = {name: step.changed(overwrite=True) for name, step in steps.items()}
        if self.dry_run:
            return "\n".join(f"{name}: {why or 'up to date'}" for name, why in plan(steps).items())
        run_steps(steps)
        return ""


class Demo(Serves):
    """Simulate a survey, map its colours and sizes, and open the explorer."""

    command = "demo"

    rows: int = option("The number of objects to simulate.", 500_000, least=1_000)
    folder: str = option("The folder for the demo's files.", "armillary-demo", metavar="PATH")

    def run(self, workers: Workers) -> str:
        self.check()
        return self.act()

    def act(self) -> str:
        from armillary.commands.recipes.runner import run_steps

        sky, placed = (f"{self.folder}/{name}.zarr" for name in ("sky", "placed"))
        features = ["mag_I", "log(kron_I)", "colors(mag_*)"]
        errors = ["mag_*=magerr_*", "kron_*=kronerr_*"]
        steps = {
            "simulate": Simulate(output=sky).changed(rows=self.rows),
            "map": MakeMap(catalogue=sky, output=placed).changed(features=features, errors=errors),
        }
        run_steps({name: step.changed(on=self.on) for name, step in steps.items()})
        return self.serve(placed, color="class")
