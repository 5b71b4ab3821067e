site_name: Armillary
site_description: Maps of huge survey catalogues and expression matrices
docs_dir: build/pages  # written by docs/site/stage.py
site_dir: build/site
use_directory_urls: false  # so that the pages also open straight from the disk

theme:
  font: false  # the reader's own, so that no page needs a network
  icon:
    logo: material/orbit
  palette:
    primary: blue grey
    accent: deep orange
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, toc.follow]
extra_css: [style.css]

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
          - guides/lyman-break.md
          - guides/photo-z.md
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
      - sky.md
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
      - regress.md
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
