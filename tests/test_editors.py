"""The language server, the lexer and the notebook magic."""

import json
import subprocess
import sys

import numpy as np
import pytest
from harness import PROGRAMS
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from pygments.token import Keyword, Name, Text

from tkc.highlight import TkLexer

GOOD = """\
GAIN = 2.5
kernel k(𝒳: f16[M, N], out Y: f32[M]):
    for i, j in grid(M, N):
        x = 𝒳[i, j]; Y[i] += GAIN * x
"""


class Editor:
    """Talks to a real server process."""

    def __init__(self, process):
        self.process = process

    def send(self, method, params, **extra):
        body = json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **extra}).encode()
        self.process.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.process.stdin.flush()

    def receive(self):
        headers = dict(line.split(b": ") for line in iter(lambda: self.process.stdout.readline().strip(), b""))
        return json.loads(self.process.stdout.read(int(headers[b"Content-Length"])))

    def ask(self, method, params):
        self.send(method, params, id=1)
        return self.receive()["result"]


def test_the_server_reports_errors_and_hovers():
    command = [sys.executable, "-c", "import tkc.lsp; tkc.lsp.serve()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        editor, file = Editor(process), {"uri": "untitled:k.tk"}
        assert editor.ask("initialize", {"capabilities": {}})["capabilities"]["hoverProvider"]

        def errors_of(text):
            editor.send(
                "textDocument/didChange", {"textDocument": file | {"version": 2}, "contentChanges": [{"text": text}]}
            )
            return editor.receive()["params"]["diagnostics"]

        def hover(line, character):
            found = editor.ask(
                "textDocument/hover", {"textDocument": file, "position": {"line": line, "character": character}}
            )
            return found and found["contents"]["value"]

        editor.send("textDocument/didOpen", {"textDocument": file | {"languageId": "tk", "version": 1, "text": GOOD}})
        assert editor.receive()["params"]["diagnostics"] == []
        assert hover(3, 8) == "`x: f32`"
        assert hover(3, 12) == "`𝒳: f16[M, N]`"
        assert hover(3, 30) == "`GAIN = 2.5`"
        assert "parallel" in hover(2, 8)
        assert "reduction" in hover(2, 11)
        assert hover(2, 4) is None

        (error,) = errors_of(GOOD.replace("GAIN *", "GIAN *"))
        assert "did you mean `GAIN`" in error["message"]
        assert error["range"] == {"start": {"line": 3, "character": 30}, "end": {"line": 3, "character": 34}}
        (error,) = errors_of(GOOD.replace("Y[i]", "Y[i + 1]"))
        assert "Y[M]" in error["message"]
        (error,) = errors_of(GOOD + "schedule s for k:\n    unroll(z)\n")
        assert error["range"]["start"]["line"] == 5
        assert errors_of(GOOD) == []


def test_the_lexer_knows_every_character_of_the_programs():
    for path in PROGRAMS.glob("*.tk"):
        tokens = list(TkLexer().get_tokens(text := path.read_text("utf-8")))
        assert "".join(part for _, part in tokens) == text
        assert Text not in dict(tokens)


def test_keywords_are_coloured_only_in_position():
    tokens = TkLexer().get_tokens("kernel k(out out: f32):\n    kernel: shared f32[2]\n    shared = out\n")
    kinds = [kind for kind, part in tokens if part in ("kernel", "out", "shared")]
    assert kinds == [Keyword, Keyword, Name, Name, Keyword, Name, Name]


def test_the_cell_magic(tmp_path):
    shell = InteractiveShell(ipython_dir=str(tmp_path))
    shell.run_line_magic("load_ext", "tkc")
    shell.run_cell_magic("tk", "GAIN=3", GOOD)
    assert shell.user_ns["k"].on("interp")(np.ones((1, 2), np.float16)).tolist() == [6]
    with pytest.raises(UsageError, match="<cell>:2:8: error: unknown name `oops`"):
        shell.run_cell_magic("tk", "", "GAIN = oops")
    with pytest.raises(UsageError, match="NAME=VALUE"):
        shell.run_cell_magic("tk", "GAIN", GOOD)
