"""Copy the manual into build/pages for Zensical, with what a repository host cannot show.

- The README is the front page, and any other file that a page links to becomes a page too.
- A line `<!-- generated: NAME -->` gives way to the function of that name in `reference.py`.
- Fences of `math` become MathML, which browsers draw without scripts or a network.
"""

import posixpath
import re
import shutil
from pathlib import Path

import latex2mathml.converter
import nbformat
import reference

ROOT = Path(__file__).parents[2]
STAGED = ROOT / "build/pages"
MATH = re.compile(r"^```math\n(.*?)\n```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")
IMAGES = (".png", ".svg")


def main():
    shutil.rmtree(STAGED, ignore_errors=True)
    shutil.copytree(ROOT / "docs/images", STAGED / "images")
    shutil.copy(ROOT / "docs/site/style.css", STAGED)
    pages = [page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md")]
    waiting, seen = ["README.md", *pages], set()
    while waiting:
        if (path := waiting.pop()) in seen or path.endswith(IMAGES) or not (ROOT / path).exists():
            continue  # Zensical reports the links that lead nowhere
        seen.add(path)
        text, staged = _as_markdown(path), STAGED / _on_site(path)
        waiting += [_resolve(path, link) for link in LINK.findall(text)]
        staged.parent.mkdir(parents=True, exist_ok=True)
        staged.write_text(_for_site(path, text), encoding="utf-8")


def _for_site(path, text):
    text = re.sub(r"<!-- generated: (\w+) -->", lambda found: getattr(reference, found[1])(), text)
    here = posixpath.dirname(_on_site(path)) or "."
    text = LINK.sub(lambda link: posixpath.relpath(_on_site(_resolve(path, link[0])), here), text)
    return MATH.sub(lambda fence: latex2mathml.converter.convert(fence[1], display="block"), text)


def _resolve(page, link):
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), link))


def _on_site(path):
    if path == "README.md":
        return "index.md"
    if path.startswith("docs/") and path.endswith((".md", *IMAGES)):
        return path.removeprefix("docs/")
    return f"repository/{path.removesuffix('.md').replace('/.', '/').lstrip('.')}.md"


def _as_markdown(path):
    file = ROOT / path
    if file.is_dir():
        names = sorted(child.name for child in file.iterdir() if child.is_file())
        return f"# {path}/\n\n" + "\n".join(f"- [{name}]({file.name}/{name})" for name in names)
    text = file.read_text(encoding="utf-8")
    if file.suffix == ".ipynb":
        return "\n\n".join(
            f"```python\n{cell.source}\n```" if cell.cell_type == "code" else cell.source
            for cell in nbformat.reads(text, as_version=4).cells
        )
    return text if file.suffix == ".md" else f"# {path}\n\n```{file.suffix[1:]}\n{text}```"


if __name__ == "__main__":
    main()
