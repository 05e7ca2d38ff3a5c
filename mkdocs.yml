site_name: newton-losses
theme:
  name: material
  font: false
nav:
  - index.md
  - choosing.md
  - method.md
  - training-loops.md
  - gpu.md
  - sorting.md
  - learning-to-rank.md
  - huggingface.md
  - migrating-sorting.md
  - paths.md
  - solvers.md
  - migrating-pyepo.md
  - linalg.md
  - stability.md
  - benchmarks.md
  - results.md
  - speed.md
  - api.md
  - architecture.md
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., algorithms]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
