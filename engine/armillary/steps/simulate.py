from dataclasses import dataclass

from armillary.steps.step import Writer, option


@dataclass(frozen=True, kw_only=True)
class Simulate(Writer):
    """Simulate a deep seven-band survey, with its truth."""

    command = "simulate"

    rows: int = option("How many objects.", 1_000_000, metavar="N", least=1)
    seed: int = option("With the rows, it fixes every value.", 0, metavar="N", least=0)

    def act(self) -> str:
        from armillary.catalogue.simulate import simulate

        simulate(self.output, **self.keywords("rows", "seed", "overwrite"))
        return f"Simulated {self.rows:,} rows in {self.output}"
