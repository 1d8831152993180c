site_name: unijob
hooks: [docs/tools/site.py]
exclude_docs: tools/
use_directory_urls: false
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
markdown_extensions: [pymdownx.superfences, {toc: {permalink: true}}]
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
nav:
  - Home: README.md
  - Learn: [tutorial.md, concepts.md]
  - Guides: [attaching.md, libraries.md, django.md, flask.md, fastapi.md, sqlalchemy.md, postgresql.md, mail.md]
  - Writing jobs: [api.md, transactions.md, steps.md, hooks.md, context.md, testing.md, recipes.md]
  - Features that use the store: [store.md, limits.md, rates.md, debounce.md, cancelling.md, schedules.md, results.md, flows.md]
  - Running them: [workers.md, checking.md, status.md, failed.md, operating.md, dashboard.md, monitoring.md, metrics.md, encryption.md, deploying.md, reliability.md, troubleshooting.md]
  - Moving: [moving.md, bridge.md, bridge-dramatiq.md, bridge-huey.md, migrating.md, translating.md]
  - Choosing: [compat_matrix.md, measurements.md, performance.md, real-code.md, probing.md]
  - Looking up: [reference.md, cli.md, backends.md, envelope.md, CHANGELOG.md]
  - Working on unijob: [CONTRIBUTING.md, architecture.md, adapters.md]
