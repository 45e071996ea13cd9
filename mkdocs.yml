site_name: certlight
strict: true
use_directory_urls: false # so that the site also opens from the disk
theme: {name: readthedocs, highlightjs: false}
hooks: [docs/tools/hooks.py]
exclude_docs: tools/
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
markdown_extensions:
  - toc: {slugify: !!python/name:markdown.extensions.toc.slugify_unicode ""} # as on GitHub
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Training: [training.md, losses.md, recipes.md, data.md, callbacks.md, experiments.md, distributed.md]
  - Certifying: [choosing.md, certify.md, claims.md, report.md, proofs.md, python.md, tables.md, regression.md, shares.md, sklearn.md, formats.md]
  - Methods: [exact.md, search.md, properties.md, l2.md, smoothing.md, lipschitz.md, threats.md, soundness.md, networks.md]
  - Reference: [api.md, symbols.md, proof-format.md, architecture.md, contributing.md, changelog.md]
