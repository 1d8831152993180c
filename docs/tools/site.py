"""MkDocs hooks. They bring the pages at the project's root into the site, and fit the links to that."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]


def on_files(files, config):
    for page in ROOT.glob("*.md"):
        files.append(File.generated(config, page.name, abs_src_path=str(page)))
    return files


def on_page_markdown(markdown, **details):
    markdown = re.sub(r"\]\((?:docs|\.\.)/([\w.]+\.(?:md|png))", r"](\1", markdown)
    markdown = re.sub(r"\[([^]]+)\]\(\.\./examples/[^)]*\)", r"`\1`", markdown)  # the site has no source files
    return re.sub(r"^<!-- \w+ -->\n", "\n", markdown, flags=re.MULTILINE)
