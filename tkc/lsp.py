"""A language server: errors as you type and, on hover, a value's type or a loop's class."""

from dataclasses import dataclass, field

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.workspace import TextDocument

from . import dsl
from .ir import driver
from .ir.errors import CompileError, Span
from .ir.nodes import Buffer, Const, Expr
from .ir.printer import describe, show


@dataclass
class Findings:
    errors: list[CompileError] = field(default_factory=list)
    hovers: dict[Span, str] = field(default_factory=dict)


def examine(text: str) -> Findings:
    """Finds the first error of the text itself or, if it has none, the first of each kernel and schedule."""
    found = Findings()
    try:
        program = dsl.parse(text)
    except CompileError as error:
        return Findings([error])
    found.hovers = {span: _describe(span, meaning) for span, meaning in program.notes.items()}
    places = {(span.line, span.column): span for span in found.hovers}
    for name, kernel in program.kernels.items():
        try:
            proved = driver.prove(kernel)
        except CompileError as error:
            found.errors.append(error)
            continue
        for loop in driver.classify(proved):
            if span := places.get((loop.line, loop.column)):
                found.hovers[span] = f"loop `{loop.name}`: **{loop.kind}**\n\n{loop.why}".strip()
        for schedule in program.schedules:
            try:
                if schedule.kernel == name:
                    driver.schedule(proved, schedule.directives)
            except CompileError as error:
                found.errors.append(error)
    return found


def _describe(span: Span, meaning: Expr | Buffer) -> str:
    name = span.text[span.column - 1 :][: span.width]
    if isinstance(meaning, Const):
        return f"`{name} = {show(meaning)}`"
    return f"`{name}: {describe(meaning) if isinstance(meaning, Buffer) else meaning.dtype}`"


def _range(document: TextDocument, span: Span | None) -> types.Range:
    """Editors count in UTF-16 units, or whatever they agreed on, and spans in characters."""
    span = span or Span("", 1, 1)
    start, end = (
        types.Position(span.line - 1, document.position_codec.client_num_units(span.text[: column - 1]))
        for column in (span.column, span.column + span.width)
    )
    return types.Range(start, end)


def create() -> LanguageServer:
    server = LanguageServer("tkc", version="", text_document_sync_kind=types.TextDocumentSyncKind.Full)
    hovers: dict[str, dict[Span, str]] = {}

    @server.feature(types.TEXT_DOCUMENT_DID_OPEN)
    @server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
    def check(params: types.DidOpenTextDocumentParams | types.DidChangeTextDocumentParams) -> None:
        document = server.workspace.get_text_document(params.text_document.uri)
        found = examine(document.source)
        hovers[document.uri] = found.hovers
        diagnostics = [
            types.Diagnostic(
                _range(document, error.span),
                error.message + (f"\nhint: {error.hint}" if error.hint else ""),
                types.DiagnosticSeverity.Error,
                source="tkc",
            )
            for error in found.errors
        ]
        server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(document.uri, diagnostics))

    @server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
    def close(params: types.DidCloseTextDocumentParams) -> None:
        hovers.pop(params.text_document.uri, None)
        server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(params.text_document.uri, []))

    @server.feature(types.TEXT_DOCUMENT_HOVER)
    def hover(params: types.HoverParams) -> types.Hover | None:
        document, at = server.workspace.get_text_document(params.text_document.uri), params.position
        for span, text in hovers.get(document.uri, {}).items():
            if span.line == at.line + 1 and (where := _range(document, span)).start <= at < where.end:
                return types.Hover(types.MarkupContent(types.MarkupKind.Markdown, text), where)
        return None

    return server


def serve() -> None:
    """Speaks the protocol on standard input and output, until the editor closes it."""
    create().start_io()
