site_name: minitensor
use_directory_urls: false  # so that the site also opens from disk
hooks: [docs/hooks.py]
watch: [README.md, CONTRIBUTING.md, minitensor]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /source/

nav:
  - Home: index.md
  - Start:
      - tutorial.md
      - from-sb3.md
  - Train:
      - rl.md
      - algorithms.md
      - runs.md
      - trainer.md
      - fine-tuning.md
      - memory.md
      - actions.md
      - imitation.md
      - pixels.md
      - atari.md
      - emulator.md
      - fetch.md
      - camera.md
  - Many agents and runs:
      - teams.md
      - self-play.md
      - tuning.md
      - population.md
  - Scale up:
      - collecting.md
      - tasks.md
      - parallel.md
      - apex.md
      - remote.md
      - cuda.md
      - jetson.md
  - The library:
      - library.md
      - layers.md
      - convolutions.md
      - recurrent.md
      - optimisers.md
      - export.md
  - Extend:
      - writing-an-agent.md
      - training-step.md
      - architecture.md
      - backward-passes.md
      - contributing.md
  - Look up:
      - settings.md
      - reference.md
      - performance.md

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: null
            heading_level: 3
            members: false  # the reference names each public member
            merge_init_into_class: true
            show_attribute_values: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
