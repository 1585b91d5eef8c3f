"""A Pygments lexer for `.tk` files."""

from typing import ClassVar

from pygments.lexer import RegexLexer, words
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Text, Whitespace

from .dsl.scope import LOOPS
from .dsl.values import FUNCTIONS
from .ir.types import DTYPES

_NAME = r"[^\W\d]\w*"


class TkLexer(RegexLexer):
    """`kernel`, `out`, `shared` and the like are keywords only in position, as they are for the compiler."""

    name = "tk"
    aliases: ClassVar[list[str]] = ["tk", "tkc"]
    filenames: ClassVar[list[str]] = ["*.tk"]
    tokens: ClassVar = {
        "root": [
            (r"#.*", Comment.Single),
            (r"(?s)(\"{3}|'{3}).*?\1", String.Doc),
            (r"([\"'])(\\.|[^\\\n])*?\1", String),
            (rf"^@{_NAME}", Name.Decorator),
            (rf"^(kernel|def|schedule)(?=[ \t]+{_NAME})", Keyword),
            (rf"((?<=^kernel )|(?<=^def )|(?<=^schedule )){_NAME}", Name.Function),
            (
                words("and assert break continue elif else for if in not or pass return while".split(), suffix=r"\b"),
                Keyword,
            ),
            (rf"(out|inout|on)(?=[ \t]+{_NAME}[ \t]*:)|(?<=: )(shared|local)(?= +{_NAME})", Keyword),
            (words(list(DTYPES), suffix=r"\b"), Keyword.Type),
            (words(["True", "False", "inf", "nan", "pi"], suffix=r"\b"), Keyword.Constant),
            (words([*FUNCTIONS, *LOOPS, "tune"], suffix=r"(?=\()"), Name.Builtin),
            (_NAME, Name),
            (r"0[xX]\w+|\.?\d([eE][+-]|[\w.])*", Number),
            (r"[-+*/%&|^~<>=!]+", Operator),
            (r"[()\[\],:;.\\]", Punctuation),
            (r"\s+", Whitespace),
            (r".", Text),
        ]
    }
