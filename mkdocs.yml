# `make docs` builds the manual into site/. Neither the build nor the pages fetch anything.
site_name: conceptry
strict: true
use_directory_urls: false  # so that the pages also open as files
hooks: [tests/tools/site_hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /repository/

theme:
  name: material
  font: false  # they would come from Google
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # GitHub's anchors

nav:
  - Contents: index.md
  - Overview: repository/README.md
  - Tutorial: tutorial.md
  - Guides:
      - own-data.md
      - radiographs.md
      - datasets.md
      - phrases.md
      - review.md
      - cluster.md
      - search.md
      - reports.md
      - deployment.md
      - python.md
      - own-model.md
  - Explanations:
      - concepts.md
      - audit.md
  - Reference:
      - commands.md
      - config.md
      - Python API: api.md
      - scores.md
      - models.md
      - results.md
      - performance.md
      - shards.md
      - formats.md
      - kernels.md
      - glossary.md
  - Project:
      - repository/CONTRIBUTING.md
      - architecture.md
      - repository/CHANGELOG.md
