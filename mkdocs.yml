site_name: Pullback
use_directory_urls: false
hooks: [docs/root_pages.py]
extra_css: [style.css]
exclude_docs: |
  *.py
  __pycache__/
  tutorials/runs/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [research]
          options:
            docstring_options: { returns_multiple_items: false }
            docstring_section_style: list
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - README.md
  - Tutorials:
      - tutorials/numpyro.md
      - tutorials/formula.md
      - tutorials/network.md
  - Bayesian models:
      - numpyro.md
      - infer.md
      - sampling.md
      - formulas.md
      - predictions.md
      - workflow.md
      - checks.md
  - Gradients:
      - gradcheck.md
      - profile.md
  - Networks:
      - training.md
      - transformer.md
      - cnn.md
  - Reference:
      - api.md
      - runs.md
      - tables.md
      - benchmarks.md
      - CHANGELOG.md
  - Contributing:
      - development.md
      - ir.md
