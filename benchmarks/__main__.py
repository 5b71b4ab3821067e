"""Run the benchmarks that are named, or all of them, each in a process of its own."""

import subprocess
import sys
from pathlib import Path


def main():
    modules = sorted(Path(__file__).parent.glob("[a-z]*.py"))
    runnable = [module.stem for module in modules if "\ndef main(" in module.read_text()]
    for name in sys.argv[1:] or [name for name in runnable if name != "gpu"]:
        print(f"\n# {name}", flush=True)
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)


if __name__ == "__main__":
    main()
