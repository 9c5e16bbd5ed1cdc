"""The manual holds together, and follows the code."""

import re
import shlex
import subprocess
import sys

import pytest

from podserve.api.parsers.registry import REASONING_FORMATS, TOOL_FORMATS
from podserve.cli.main import make_parser
from podserve.config.settings import INERT, Settings, flag
from support import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
CHANGELOG = ROOT / "CHANGELOG.md"
RELEASED_EXAMPLES = ROOT / "tests" / "data" / "released_examples"
FOLDERS = "api|bench|cli|cluster|common|config|deploy|docs|kernels|protos|scheduler|scripts|tests|worker"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them, numbering a heading that comes again."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    names = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{name}-{count}" if count else name for name in names for count in range(names.count(name))}


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\((?!\w+:)([^)]*)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def commands(page):
    """The words after `podserve` in each line of shell, but for a synopsis with [optional parts]."""
    blocks = "".join(re.findall(r"^ *```.*?^ *```", page.read_text(), flags=re.DOTALL | re.MULTILINE))
    for line in re.findall(r"^(?:\$ )?podserve (.*)", blocks.replace("\\\n", ""), re.MULTILINE):
        if " [" not in line:
            yield shlex.split(re.split(r" [&|>]", line)[0], comments=True)


@each_page
def test_every_command_is_one_that_podserve_takes(page):
    for words in commands(page):
        make_parser().parse_args(words)


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: page.name)
def test_every_link_and_anchor_resolves(page):
    broken = [
        f"{path.name}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


@each_page
def test_every_file_that_a_page_names_exists(page):
    files = re.findall(rf"(?<![\w/.-])(?:{FOLDERS})/[\w/.-]*\.(?:py|md|sh|txt|yaml|json|proto)\b", page.read_text())
    folders = re.findall(rf"`((?:{FOLDERS})/[\w/-]*)`", page.read_text())
    assert not [path for path in files + folders if not (ROOT / path).exists()]


def test_every_module_that_the_manual_runs_exists():
    manual = "".join(page.read_text() for page in PAGES)
    modules = re.findall(r"python -m podserve\.([\w.]+)", manual)
    assert modules
    paths = [ROOT / module.replace(".", "/") for module in modules]
    assert not [path for path in paths if not (path.with_suffix(".py").exists() or (path / "__main__.py").exists())]


def test_every_page_that_the_source_names_exists():
    sources = [path for folder in FOLDERS.split("|") for path in (ROOT / folder).rglob("*.*")]
    sources = [path for path in sources if not path.is_relative_to(RELEASED_EXAMPLES)]  # They name that release's.
    texts = (path.read_text() for path in sources if path.suffix in (".py", ".yaml", ".sh", ".j2"))
    named = {ROOT / name for text in texts for name in re.findall(r"\bdocs/[\w/-]+\.md", text)}
    assert named
    assert named <= set(PAGES)


def test_the_readme_leads_to_every_page():
    assert {README, *(path for path, _ in links(README))} >= set(PAGES)


def test_the_manual_lists_every_setting_as_the_code_describes_it():
    subprocess.run([sys.executable, ROOT / "scripts" / "generate_settings_page.py", "--check"], check=True)
    manual = (ROOT / "docs" / "guide" / "settings.md").read_text()
    assert all(f"| `{flag(name)}` |" in manual for name in (*Settings.model_fields, *INERT) if name != "model")


def test_the_manual_names_every_parser():
    """Neither `--help` nor the settings page lists them."""
    manual = (ROOT / "docs" / "guide" / "chat.md").read_text()
    assert not [name for name in (*TOOL_FORMATS, *REASONING_FORMATS) if f"`{name}`" not in manual]
