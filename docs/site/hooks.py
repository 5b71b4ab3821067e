"""What the site adds to the pages as a repository host shows them.

- The README is the front page, and any other file that a page links to becomes a page too.
- A line `<!-- generated: NAME -->` gives way to the function of that name in `reference.py`.
- Fences of `math` become MathML, which browsers draw without scripts or a network.
"""

import posixpath
import re
from pathlib import Path

import latex2mathml.converter
import nbformat
import reference
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")
IMAGES = (".png", ".svg")


def on_config(config):
    fence = {"name": "math", "class": "math", "format": _mathml}
    config.mdx_configs["pymdownx.superfences"] = {"custom_fences": [fence]}


def on_files(files, config):
    pages = {f"docs/{page.src_uri}": page for page in files.documentation_pages()}
    waiting, seen = ["README.md", *pages], set()
    while waiting:
        if (path := waiting.pop()) in seen or path.endswith(IMAGES) or not (ROOT / path).exists():
            continue  # MkDocs reports the links that lead nowhere
        seen.add(path)
        text = _as_markdown(path)
        waiting += [_resolve(path, link) for link in LINK.findall(text)]
        if path in pages:
            pages[path].content_string = _for_site(path, text)
        else:
            files.append(File.generated(config, _on_site(path), content=_for_site(path, text)))


def _for_site(path, text):
    text = re.sub(r"<!-- generated: (\w+) -->", lambda found: getattr(reference, found[1])(), text)
    here = posixpath.dirname(_on_site(path)) or "."
    return LINK.sub(lambda link: posixpath.relpath(_on_site(_resolve(path, link[0])), here), text)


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


def _mathml(source, *_, **__):
    return latex2mathml.converter.convert(source, display="block")
