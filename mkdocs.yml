site_name: mate_plugin
theme:
  name: readthedocs
  highlightjs: false
extra_css: [tables.css]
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
  - API reference: api.md
  - code.md
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
exclude_docs: "*.py"
