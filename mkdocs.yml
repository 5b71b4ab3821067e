site_name: Armillary
site_description: Maps of huge survey catalogues and expression matrices
site_dir: build/site
strict: true
use_directory_urls: false  # so that the pages also open straight from the disk
hooks: [docs/site/hooks.py]
exclude_docs: |
  /site/*.py
  __pycache__/
not_in_nav: /repository/
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the reader's own, so that no page needs a network
  icon:
    logo: material/orbit
  palette:
    primary: blue grey
    accent: deep orange
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, toc.follow]
extra_css: [site/style.css]

markdown_extensions:
  - def_list
  - md_in_html
  - pymdownx.highlight
  - pymdownx.snippets: {check_paths: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

nav:
  - Start:
      - Armillary: index.md
      - gallery.md
      - choosing.md
      - Guides:
          - guides/quasars.md
          - guides/redshifts.md
          - guides/expression.md
          - guides/cytometry.md
          - guides/portraits.md
      - surveys.md
      - limits.md
  - Data:
      - ingest.md
      - expression.md
      - features.md
      - export.md
      - simulator.md
  - Models:
      - models.md
      - embedding.md
      - linear.md
      - hierarchies.md
      - isomap.md
      - autoencoder.md
      - classify.md
      - extending.md
  - Results:
      - explorer.md
      - clustering.md
      - summaries.md
      - calibration.md
      - outliers.md
      - diagnose.md
      - time-courses.md
  - Running:
      - recipes.md
      - clusters.md
      - gpu.md
  - Reference:
      - commands.md
      - api.md
      - Stored formats: stores.md
      - methods.md
      - benchmarks.md
  - Development:
      - repository/CONTRIBUTING.md
      - architecture.md
      - repository/CHANGELOG.md
