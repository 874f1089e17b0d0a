site_name: jaxmdp
nav:
  - index.md
  - tutorial.md
  - models.md
  - solving.md
  - criteria.md
  - structured.md
  - learning.md
  - agents.md
  - derivatives.md
  - large.md
  - importing.md
  - examples.md
  - exercises.md
  - benchmarks.md
  - api.md
  - internals.md
  - contributing.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            show_source: false
