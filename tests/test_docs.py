"""Runs the fenced examples of the README and of docs/, page by page, in a folder that holds a copy of examples/.

    ```tk                       must compile; a block of schedules alone joins the page's last file
    ```tk title="name.tk"       and is saved under that name
    ```python                   is executed, in one namespace for the page
    ```console                  each `$ tkc ...` and `$ python ...` must succeed; other lines are ignored

After the language, `error` expects a failure and `skip` leaves the block out. Other languages are not run.
"""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt

import tkc
from tkc.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


class Reader:
    def __init__(self):
        self.text, self.title, self.namespace = "", None, {"__name__": "__main__"}

    def tk(self, code, words, _where):
        title = next((word.removeprefix("title=") for word in words if word.startswith("title=")), None)
        if all(line.startswith("schedule ") for line in re.findall(r"^[^\s#].*", code, re.MULTILINE)):
            code, title = f"{self.text}\n{code}", title or self.title
        if title:
            Path(title).write_text(code)
        if "error" in words:
            with pytest.raises(tkc.CompileError):
                tkc.parse(code)
        else:
            tkc.parse(code)
            self.text, self.title = code, title

    def python(self, code, words, where):
        program = compile(code, where, "exec")
        if "error" in words:
            with pytest.raises(tkc.Error):
                exec(program, self.namespace)
        else:
            exec(program, self.namespace)

    def console(self, code, words, _where):
        for line in re.findall(r"^\$ ((?:tkc|python) .*)", code.replace("\\\n", ""), re.MULTILINE):
            program, *arguments = shlex.split(line, comments=True)
            if program == "tkc":
                result = CliRunner().invoke(main, arguments, catch_exceptions=False)
                status, output = result.exit_code, result.output
            else:
                done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
                status, output = done.returncode, done.stderr
            assert status == ("error" in words), f"{line}\n{output}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    reader = Reader()
    for block in MarkdownIt().parse(page.read_text()):
        language, *words = shlex.split(block.info if block.type == "fence" else "") or [""]
        if language in ("tk", "python", "console") and "skip" not in words:
            where = f"{page.name}:{block.map[0] + 1}"
            try:
                getattr(reader, language)(block.content, words, where)
            except BaseException as error:
                error.add_note(f"in the example at {where}")
                raise


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    inline = [child for token in MarkdownIt().enable("table").parse(page.read_text()) for child in token.children or []]
    links = [token.attrs.get("href") or token.attrs.get("src") or "" for token in inline]
    assert [link for link in links if ":" not in link and not (page.parent / link.partition("#")[0]).exists()] == []
