site_name: fnopt
site_description: Functional optimizers for JAX whose steps cost only the table rows that a batch touched
strict: true

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Use the dark theme}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Use the light theme}

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/fence_doctests.py]
            docstring_options: {warn_missing_types: false}
            filters: ["!^_", "!^tree_(un)?flatten"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 72
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - index.md
      - demo.md
      - notebooks.md
  - Guide:
      - parameters.md
      - gradients.md
      - optimizers.md
      - exact.md
      - training.md
      - vocabulary.md
      - checkpoints.md
  - Hardware:
      - backends.md
      - sharding.md
      - offload.md
  - Other tools:
      - optax.md
      - flax.md
      - keras-numpyro.md
      - formats.md
      - operations.md
  - Look up:
      - reference.md
      - performance.md
      - limits.md
      - architecture.md
