# `make docs` executes the notebooks and then builds this into build/site.
site_name: torch-systolic
site_description: A native PyTorch backend for TPUs
site_url: !ENV READTHEDOCS_CANONICAL_URL
site_dir: build/site
strict: true
exclude_docs: |
  *.py
  __pycache__/
  __marimo__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, toc.integrate, navigation.footer, content.code.copy, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [site/style.css]

hooks: [docs/site/hooks.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            group_by_category: false
            heading_level: 3
            show_docstring_modules: false
            show_labels: false
            separate_signature: true
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - admonition
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

nav:
  - Home: index.md
  - install.md
  - examples.md
  - ecosystem.md
  - migrating.md
  - Guide:
      - guide/start.md
      - guide/execution.md
      - guide/recompiles.md
      - guide/compile.md
      - guide/precision.md
      - guide/kernel.md
      - guide/plan.md
      - guide/mesh.md
      - guide/parallel.md
  - Topics:
      - tpu.md
      - plan.md
      - compile.md
      - capture.md
      - cache.md
      - shapes.md
      - depth.md
      - kernels.md
      - mesh.md
      - distributed.md
      - debugging.md
  - Reference:
      - api.md
      - environment.md
      - ops.md
      - performance.md
      - differences.md
      - errors.md
      - patches.md
      - architecture.md
