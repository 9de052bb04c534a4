site_name: maialens
site_description: Hooks, sparse autoencoders and steering for Maia-2
use_directory_urls: false
exclude_docs: build.py
hooks: [docs/build.py]
extra_css: [style.css]

theme:
  name: material
  font: false  # The manual works offline.
  palette: { primary: blue grey }
  features: [content.code.copy, navigation.sections]

nav:
  - index.md
  - Tutorials:
      - tutorials/hooks.md
      - tutorials/rating.md
      - tutorials/sae.md
      - tutorials/steering.md
      - tutorials/concept.md
      - tutorials/forks.md
      - tutorials/why.md
      - tutorials/squares.md
      - tutorials/threats.md
      - tutorials/othello.md
  - Manual:
      - models.md
      - mini.md
      - maia3-mini.md
      - explorer.md
      - hooks.md
      - transformer-lens.md
      - files.md
      - saes.md
      - analyses.md
      - circuits.md
      - pictures.md
      - paper.md
      - playing-dumb.md
      - othello.md
      - scale.md
      - performance.md
      - new-model.md
      - architecture.md
  - api.md

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: { permalink: true, toc_depth: 2 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            extensions: [docs/build.py:FencedExamples]
            heading_level: 2
            members_order: source
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
