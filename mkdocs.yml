site_name: mate_plugin
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - photos.md
  - hosts.md
  - refinement.md
  - recipes.md
  - backbones.md
  - saving.md
  - training.md
  - data.md
  - method.md
  - results.md
  - speed.md
  - api.md
  - code.md
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
