"""Recipes: steps written down in TOML, of which only those that are out of date are run."""

from dataclasses import dataclass, replace
from pathlib import Path

from armillary.commands.base import Command, Workers, argument, option
from armillary.commands.fit import FitPPS
from armillary.commands.io import Simulate
from armillary.commands.project import Project
from armillary.commands.view import Explore, Serves


@dataclass(frozen=True, kw_only=True)
class Run(Command):
    """Run the steps of a recipe that are out of date."""

    command = "run"

    recipe: str = argument("A TOML file of steps.")
    dry_run: bool = option("Only say which steps would run, and why.", False)
    folder: str | None = option(
        "Where the steps' relative paths start. By default, beside the recipe.", metavar="PATH"
    )
    set: list[str] | None = option("Change a step's setting.", metavar="STEP.KEY=VALUE")
    overwrite: bool = option("Replace outputs that the recipe did not write.", False)

    def run(self, workers: Workers) -> str:
        return self.act()  # each step asks for its own workers, and only if it has work

    def act(self) -> str:
        from armillary.commands.recipes.recipe import read_recipe
        from armillary.commands.recipes.runner import plan, run_steps

        steps = read_recipe(Path(self.recipe), self.folder, self.set or [], self.on)
        if self.overwrite:
            steps = {name: replace(step, overwrite=True) for name, step in steps.items()}
        if self.dry_run:
            return "\n".join(f"{name}: {why or 'up to date'}" for name, why in plan(steps).items())
        run_steps(steps)
        return ""


@dataclass(frozen=True, kw_only=True)
class Demo(Serves):
    """Simulate a survey, map it onto a sphere, and open the explorer."""

    command = "demo"

    rows: int = option("How many objects.", 500_000, metavar="N", least=1_000)
    folder: str = option("Where to keep its files.", "armillary-demo", metavar="PATH")

    def run(self, workers: Workers) -> str:
        self.check()
        return self.act()

    def act(self) -> str:
        from armillary.commands.recipes.runner import run_steps

        sky, model, placed = (f"{self.folder}/{name}.zarr" for name in ("sky", "map", "placed"))
        steps = {
            "simulate": Simulate(rows=self.rows, output=sky, on=self.on),
            "fit": FitPPS(
                catalogue=sky,
                output=model,
                on=self.on,
                max_iter=40,
                passes=1,
                projection="triangle",
            ),
            "project": Project(model=model, catalogue=sky, output=placed, on=self.on),
        }
        run_steps(steps)
        serving = self.keywords("port", "address", "no_browser")
        return Explore(placed=placed, color="class", **serving).act()
