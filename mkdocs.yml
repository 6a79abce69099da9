site_name: elbowroom
site_dir: build/site
use_directory_urls: false # so that it can be read from a folder
strict: true
validation:
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false
markdown_extensions:
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members_order: source
            filters: ["!^_"]
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_options:
              warn_missing_types: false
              returns_multiple_items: false
              returns_named_value: false
nav:
  - index.md
  - Guide:
      - guide/loop.md
      - guide/trainer.md
      - guide/lightning.md
      - guide/compile.md
      - guide/jax.md
      - guide/refusals.md
      - guide/leaks.md
  - reference.md
  - limits.md
  - architecture.md
  - measurements.md
