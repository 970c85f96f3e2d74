"""Run the manual's examples as they are written, and validate its commands, keys and links."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from latentcbf import SafetyFilter
from latentcbf.runtime.filter import RuntimeFilter
from pipelines.commands import COMMANDS, get_implied_overrides
from pipelines.commands.label.server import LabelServer
from pipelines.config.loader import compose_config, list_dotted_keys
from pipelines.config.schema import validate_config

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
CODE_BLOCK = re.compile(r"```(\w+)\n(.*?)```", re.DOTALL)


def read_page(page):
    return (ROOT / page).read_text("utf-8")


def read_section(page, heading):
    """Return the text under the second-level `heading`."""
    return read_page(page).split(f"\n## {heading}\n")[1].split("\n## ")[0]


def list_blocks(text, language):
    return [code for block_language, code in CODE_BLOCK.findall(text) if block_language == language]


def list_commands(text):
    """Return the arguments of each `latentcbf` command in the code blocks and the inline code of `text`."""
    prose = CODE_BLOCK.sub("", text)
    code = [*list_blocks(text, "sh"), *re.findall(r"^    .*", prose, re.MULTILINE), *re.findall(r"`([^`]*)`", prose)]
    lines = re.findall(r"(?:^|[ /])(?<!from )latentcbf ([a-z][^&\n]*)", "\n".join(code), re.MULTILINE)
    return [tuple(shlex.split(line, comments=True)) for line in lines]


def list_anchors(path):
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", path.read_text("utf-8")).lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])  # the command line appends to it


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != "docs/tutorial.md" and list_blocks(read_page(page), "python")]
)
def test_python_blocks_run(page):
    namespace = {}
    for code in list_blocks(read_page(page), "python"):
        exec(code, namespace)
    if page in ("README.md", "docs/deployment.md"):
        assert namespace["info"]["success"]


def test_tutorial_produces_running_filter(run_cli, monkeypatch):
    monkeypatch.setattr(LabelServer, "serve_forever", lambda server: None)
    monkeypatch.setattr("webbrowser.open", lambda url: None)
    namespace = {}
    for block in CODE_BLOCK.finditer(read_page("docs/tutorial.md")):
        if block[1] == "python":
            exec(block[2].replace("episode_count = 300", "episode_count = 12"), namespace)
        for arguments in list_commands(block[0]):
            run_cli(*arguments, "size=tiny")
    assert namespace["done"] and len(Path("shadow.jsonl").read_text("utf-8").splitlines()) > 10
    assert {"filter.onnx", "audit.json", "report"} <= {path.name for path in Path("runs/mine").iterdir()}

    section = read_section("docs/importing.md", "Label failures")  # it continues in the tutorial's run directory
    Path("labels.csv").write_text(list_blocks(section, "csv")[0], "utf-8")
    run_cli(*list_commands(section)[0], "size=tiny")


def test_commands_are_valid():
    Path("runs/mine/filter").mkdir(parents=True)
    Path("examples").symlink_to(ROOT / "examples")
    commands = {command for page in PAGES for command in list_commands(read_page(page))}
    assert len(commands) > 20 and {name for name, *_ in commands} <= COMMANDS.keys()
    for overrides in {(*get_implied_overrides(name, overrides), *overrides) for name, *overrides in commands}:
        validate_config(compose_config([*overrides]))


def test_reference_lists_existing_commands_and_keys():
    def list_row_names(heading):
        cells = re.findall(r"^\| (`.*?) \|", read_section("docs/configuration.md", heading), re.MULTILINE)
        return {name.removesuffix(".") for cell in cells for name in re.findall(r"`([\w.-]+)", cell)}

    settings = compose_config([])
    valid_keys = {*list_dotted_keys(settings), "size"}
    assert list_row_names("Commands") == COMMANDS.keys()
    assert list_row_names("Keys") - valid_keys == set()
    for page in PAGES:
        names = re.findall(r"`(\w+(?:\.\w+)+)[`=]", read_page(page))
        keys = {name for name in names if name.split(".")[0] in settings and not re.search(r"\.(py|json|onnx)$", name)}
        assert keys - valid_keys == set(), page


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_relative_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_page(page)):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        assert not anchor or anchor in list_anchors(path), f"{target}#{anchor}"


def test_safe_learning_example_prevents_training_failures(dubins_filter, monkeypatch, capsys):
    # Reuse the fixture's compiled step, because the example loads the same filter three times.
    monkeypatch.setattr(SafetyFilter, "load", lambda _, shadow: RuntimeFilter(dubins_filter.backend, shadow=shadow))
    monkeypatch.setattr(sys, "argv", ["safe_learning.py", "--steps", "1000", "--tests", "1"])
    runpy.run_path(str(ROOT / "examples" / "safe_learning.py"), run_name="__main__")
    failures = {name: int(count) for name, count in re.findall(r"(\w+): (\d+) failures", capsys.readouterr().out)}
    assert failures["unguarded"] >= 8 and failures["shaped"] >= 8 and failures["filtered"] <= 2
