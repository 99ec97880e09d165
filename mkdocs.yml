site_name: jaxckpt
site_description: The fastest JAX training step that fits a memory budget.
strict: true
use_directory_urls: false  # The built site also opens from a folder.
exclude_docs: "*.py"
hooks: [docs/hooks.py]
watch: [jaxckpt]

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - toc: { permalink: true, toc_depth: 3 }
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            line_length: 88
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
            filters: ["!^_"]

nav:
  - Read first:
      - index.md
      - training.md
      - fitting.md
      - devices.md
  - Look up:
      - step.md
      - restarts.md
      - large-models.md
      - compact.md
      - layouts.md
      - long-context.md
      - verifying.md
      - targets.md
      - snapshots.md
      - finetuning.md
  - In a loop of your own:
      - recomputation.md
      - accumulation.md
      - trainers.md
  - Reference:
      - settings.md
      - api.md
      - limits.md
      - planner.md
      - glossary.md
      - benchmarks.md
