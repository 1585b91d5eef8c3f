"""Applying a list of directives: their arguments, the names they use, and the order of the work."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, reduce

from ..analysis.accesses import among, map_loops
from ..analysis.classes import mark_independent
from ..analysis.fills import place_fills
from ..errors import CompileError, Span
from ..facts import Facts
from ..limits import LARGEST_FACTOR, MOST_DIRECTIVES, check, check_growth
from ..nodes import Body, Buffer, For, Kernel, Scope, Var
from ..schedule import Argument, Directive, Name, Tune
from ..simplify import remove_dead, without
from ..target import Target
from ..walk import loops, uses
from .absorb import absorb
from .alternate import alternate
from .bind import AXES, check_axes, mark
from .cap import cap
from .claim import claim
from .distribute import separate
from .duplicate import duplicate
from .expand import expand
from .fuse import fuse
from .merge import merge
from .pack import pack
from .panel import panel
from .pipeline import pipeline
from .producers import compute_at, inline, producer_of, take_producer
from .refusal import Dependence, Refusal
from .relay import relay
from .reorder import reorder
from .seek import seek
from .segments import segments
from .settle import check_unrolled_size, confirm, fit_extents, interleave, spread, write_out
from .skew import skew
from .split import pad, split
from .stage import Staging, stage
from .subtotal import subtotal
from .tabulate import tabulate
from .tensorize import Tensorizing
from .ties import record_positions
from .unfuse import unfuse

USAGE = {
    "split": "a, b = split(i, 8)",
    "pad": "pad(i, 1) or pad(i)",
    "cap": "cap(t)",
    "tile": "io, jo, ii, ji = tile(i, j, 64, 64)",
    "fuse": "f = fuse(i, j)",
    "unfuse": "y, x = unfuse(f)",
    "reorder": "reorder(a, b, c)",
    "distribute": "distribute(i)",
    "absorb": "absorb(j)",
    "duplicate": "duplicate(j)",
    "subtotal": "subtotal(k)",
    "expand": "expand(k)",
    "merge": "merge(i, j)",
    "skew": "skew(i, j, 1)",
    "panel": "panel(k, 32)",
    "segments": "segments(s)",
    "claim": "claim(i)",
    "relay": "relay(i, 64)",
    "seek": "seek(i)",
    "tabulate": "tabulate(j)",
    "pack": "pack(k)",
    "alternate": "alternate(t) or alternate(t, 2)",
    "bind": "bind(i, block.x)",
    "parallel": "parallel(i)",
    "unroll": "unroll(i)",
    "vectorize": "vectorize(i)",
    "stage": "As = stage(A, ko, shared)",
    "pipeline": "pipeline(ko, 2) or pipeline(i, [0, 1, 2])",
    "inline": "inline(T)",
    "compute_at": "compute_at(T, io)",
    "tensorize": "tensorize(ii, ji, ki)",
}
# While only these have run, zeros are still implicit.
ARRANGING = (
    "cap",
    "unfuse",
    "reorder",
    "distribute",
    "absorb",
    "duplicate",
    "subtotal",
    "expand",
    "merge",
    "skew",
    "panel",
    "tabulate",
    "pack",
    "alternate",
)


@dataclass
class Scheduling:
    """A kernel part of the way through a schedule.

    Copies and pipelines depend on the threads and tiles, so they wait until the loops are final.
    """

    kernel: Kernel
    target: Target
    source: Body | None = None  # the body when its zeros were made explicit
    warnings: list[str] = field(default_factory=list)
    waiting: list[tuple[tuple[int, int], Directive, Callable[[], None]]] = field(default_factory=list)
    heirs: dict[Var, set[Var]] = field(default_factory=dict)  # the innermost loops that a loop became
    blame: dict[str, Span | None] = field(default_factory=dict)  # the directive behind a loop's kind or a copy
    pinned: set[Var] = field(default_factory=set)  # the loops that waiting directives name
    copies: set[str] = field(default_factory=set)
    wasteful: list[Directive] = field(default_factory=list)  # those whose copies are mostly never used

    def __post_init__(self) -> None:
        self.facts = Facts.of(self.kernel)

    @property
    def body(self) -> Body:
        return self.kernel.body

    @body.setter
    def body(self, body: Body) -> None:
        self.kernel = replace(self.kernel, body=body)

    def apply(self, directive: Directive) -> None:
        if directive.name not in ARRANGING:
            self.make_zeros_explicit()
        with self.blaming(directive.span):
            if directive.name not in USAGE:
                raise Refusal(f"there is no directive {directive.name}", _suggest(directive.name, USAGE))
            self._apply(directive, [_default(argument) for argument in directive.arguments])
        check_growth(self.body, directive.span)

    def make_zeros_explicit(self) -> None:
        if self.source is None:
            self.kernel = place_fills(self.kernel)
            self.source = self.body

    def finish(self) -> None:
        self.make_zeros_explicit()
        with self.blaming():
            body = spread(confirm(self.body, self.facts), self.facts, self.target, self._final(self.pinned))
            self.body = interleave(fit_extents(body, self.facts, self.target), self.facts)
        for _, directive, work in sorted(self.waiting, key=lambda entry: entry[0]):
            with self.blaming(directive.span):
                work()
            check_growth(self.body, directive.span)
        with self.blaming():
            self.body = remove_dead(confirm(spread(self.body, self.facts, self.target, ()), self.facts))
            check_axes(self.body)
        check_unrolled_size(self.body)
        self.body = write_out(self.body, self.facts)

    @contextmanager
    def blaming(self, span: Span | None = None) -> Iterator[None]:
        """Reports a refusal at `span` or, without one, at the directive behind its subject."""
        try:
            yield
        except Refusal as refusal:
            match refusal.subject:
                case For(var) as loop:
                    span = span or self.blame.get(var.name) or loop.span
                case Buffer(name):
                    span = span or self.blame.get(name)
            raise CompileError(str(refusal), span or self.kernel.span, refusal.hint) from refusal

    def _apply(self, directive: Directive, arguments: list[Name | int | tuple[int, ...]]) -> None:
        results = [Var(name) for name in directive.results]
        names = [argument for argument in arguments if isinstance(argument, Name)]
        numbers = [argument for argument in arguments if isinstance(argument, int)]
        match directive.name, arguments, len(results):
            case "split", [Name() as loop, *rest], count if rest == numbers and count == len(numbers) + 1 > 1:
                self._split(self.loops(loop), numbers, results)
            case "pad", [Name() as loop, int(count)], 0 if 0 <= count <= LARGEST_FACTOR:
                self._change(self.loops(loop), lambda old, facts: (pad(old, count, facts),))
            case "pad", [Name() as loop], 0:
                self._change(self.loops(loop), lambda old, facts: (pad(old, None, facts),))
            case "tile", [Name() as a, Name() as b, int(rows), int(columns)], 4:
                first, second = self.loops(a), self.loops(b)
                down, across = self._split(first, [rows], results[::2]), self._split(second, [columns], results[1::2])
                self._reorder([down[0], across[0], down[1], across[1]])
            case "fuse", [_, _, *_], 1 if names == arguments:
                reduce(partial(self._fuse, name=results[0].name), [self.loops(name) for name in names])
                self.body = confirm(self.body, self.facts)
            case "unfuse", [Name() as loop], 2:
                made = {old: [Var(var.name) for var in results] for old in self.loops(loop)}
                self._change(set(made), lambda old, facts: (unfuse(old, facts, made[old.var]),))
                self.heirs |= {old: {new[-1]} for old, new in made.items()}
                self.body = mark_independent(self.body, self.facts)
            case "reorder", [_, _, *_], 0 if names == arguments:
                self._reorder([self.loops(name) for name in names])
            case "distribute", [Name() as loop], 0:
                self._change(self.loops(loop), self._distribute)
                self.body = mark_independent(self.body, self.facts)
            case "absorb", [Name() as loop], 0:
                if (absorbed := absorb(self.body, self.facts, self.loops(loop))) == self.body:
                    raise Refusal(
                        f"{loop} must end a body whose other statements only set variables that it leaves alone"
                    )
                self.body = mark_independent(absorbed, self.facts)
            case "duplicate", [Name() as loop], 0:
                chosen = self.loops(loop)
                self._require_arranging(directive)
                self._change(chosen, lambda old, _: duplicate(old))
                self.body = mark_independent(self.body, self.facts)
            case "subtotal", [Name() as loop], 0:
                self._change(self.loops(loop), subtotal)
            case "expand" | "cap", [Name() as loop], 0:
                self._require_arranging(directive)
                self._change(self.loops(loop), expand if directive.name == "expand" else cap)
                self.body = mark_independent(self.body, self.facts)
            case "merge", [Name() as first, Name() as second], 0:
                pair = self.loops(first), self.loops(second)
                self._require_arranging(directive)
                self._merge(*pair)
            case "skew", [Name() as loop, Name() as inner, int(factor)], 0 if 1 <= factor <= LARGEST_FACTOR:
                self._change(self.loops(loop), partial(skew, inner=self.loops(inner), factor=factor))
                self.body = confirm(mark_independent(self.body, self.facts), self.facts)
            case "segments" | "claim", [Name() as loop], 0:
                self._change(self.loops(loop), segments if directive.name == "segments" else claim)
                self.body = mark_independent(self.body, self.facts)
            case "panel", [Name() as loop, int(extent)], 0 if 1 <= extent <= LARGEST_FACTOR:
                self._require_arranging(directive)
                self._change(self.loops(loop), partial(panel, extent=extent))
                self.body = mark_independent(self.body, self.facts)
            case "relay", [Name() as loop, int(extent)], 0 if 1 <= extent <= LARGEST_FACTOR:
                self._change(self.loops(loop), partial(relay, extent=extent))
                self.body = mark_independent(self.body, self.facts)
            case "seek", [Name() as loop], 0:
                self._change(self.loops(loop), lambda old, _: seek(old))
                self.body = mark_independent(self.body, self.facts)
            case "pack" | "tabulate", [Name() as loop], 0:
                self._require_arranging(directive)
                self.body = (pack if directive.name == "pack" else tabulate)(self.body, self.facts, self.loops(loop))
            case "alternate", [Name() as loop, *rest], 0 if rest in ([], [1], [2]):
                chosen = self.loops(loop)
                self._require_arranging(directive)
                self.body = alternate(self.body, self.facts, chosen, doubled=rest == [2])
            case "bind", [Name() as loop, Name(axis, None)], 0:
                if axis not in AXES:
                    raise Refusal(f"there is no axis {axis}", f"the axes are {', '.join(AXES)}")
                self._mark(loop, axis, directive)
            case "parallel" | "unroll" | "vectorize", [Name() as loop], 0:
                self._mark(loop, directive.name, directive)
            case "stage", [
                Name(tensor),
                Name() as loop,
                Name("shared" | "local" | "global" as scope),
                *rest,
            ], 0 | 1 if len(names) == len(arguments) <= 4:
                name = results[0].name if results else f"{tensor}_{scope}"
                self._stage(directive, tensor, self.loops(loop), scope, name, self.loops(names[3]) if rest else set())
            case "inline", [Name(tensor)], 0:
                self._inline(tensor)
            case "compute_at", [Name(tensor), Name() as loop], 0:
                chosen, last = self.loops(loop), producer_of(tensor, self.source or ()).position
                self.pinned |= chosen
                self.waiting.append(((0, -last), directive, lambda: self._compute_at(tensor, self._final(chosen))))
            case "pipeline", [Name() as loop, int() | tuple() as stages], 0:
                chosen = self.loops(loop)
                self.waiting.append(((3, 0), directive, lambda: self._pipeline(self._final(chosen), stages)))
            case "tensorize", [Name(), Name(), Name()], 0:
                self._tensorize(directive, [self.loops(name) for name in names])
            case _:
                raise Refusal(
                    f"these arguments or results do not fit {directive.name}", f"for example: {USAGE[directive.name]}"
                )

    def loops(self, name: Name) -> set[Var]:
        found = list(dict.fromkeys(loop.var for loop in loops(self.body) if loop.var.name == name.text))
        if not found:
            known = dict.fromkeys(loop.var.name for loop in loops(self.body))
            raise Refusal(f"there is no loop {name.text} now", _suggest(name.text, known))
        if name.index is not None and not 0 <= name.index < len(found):
            raise Refusal(f"there is no {name}: {len(found)} loops are named {name.text}", "they count from 0")
        return set(found if name.index is None else [found[name.index]])

    def _require_arranging(self, directive: Directive) -> None:
        if self.source is not None:
            raise Refusal(f"{directive.name} must come before the directives that split or bind loops")

    def _change(self, chosen: set[Var], change: Callable[[For, Facts], Body]) -> None:
        self.body = map_loops(self.body, self.facts, among(chosen), change)

    def _final(self, chosen: set[Var]) -> set[Var]:
        return chosen.union(*(self._final(self.heirs[var]) for var in chosen & self.heirs.keys()))

    def _split(self, chosen: set[Var], extents: list[int], names: Sequence[Var]) -> list[set[Var]]:
        if not all(1 <= extent <= LARGEST_FACTOR for extent in extents):
            raise Refusal(f"the extent of a split must be from 1 to {LARGEST_FACTOR}")
        made = {old: [Var(var.name) for var in names] for old in chosen}
        self._change(set(made), lambda loop, facts: (split(loop, facts, made[loop.var], extents),))
        self.heirs |= {old: {new[-1]} for old, new in made.items()}
        return [set(level) for level in zip(*made.values(), strict=True)]

    def _fuse(self, outer: set[Var], inner: set[Var], name: str) -> set[Var]:
        pairs = [
            (loop.var, other.var)
            for loop in filter(among(outer), loops(self.body))
            for other in filter(among(inner), loops(loop.body))
        ]
        if not pairs:
            raise Refusal("each loop must be inside the one before it", "reorder them first")
        made = {old: Var(name) for old, _ in pairs}
        self._change(set(made), lambda loop, facts: fuse(loop, facts, inner, made[loop.var]))
        self.heirs |= {old: {made[pair[0]]} for pair in pairs for old in pair}
        return set(made.values())

    def _distribute(self, loop: For, facts: Facts) -> Body:
        hoisted, copies = separate(loop, facts)
        self.heirs.setdefault(loop.var, set()).update(copy.var for copy in copies)
        return (*hoisted, *copies)

    def _merge(self, first: set[Var], second: set[Var]) -> None:
        if (merged := merge(self.body, self.facts, first, second)) == self.body:
            raise Refusal("the second loop must come right after the first")
        self.body = mark_independent(merged, self.facts)

    def _reorder(self, order: list[set[Var]]) -> None:
        if sum(map(len, order)) != len(set().union(*order)):
            raise Refusal("a loop is named twice")
        self.body = confirm(reorder(self.body, self.facts, order), self.facts)

    def _mark(self, name: Name, kind: str, directive: Directive) -> None:
        def change(loop: For, facts: Facts) -> Body:
            if loop.kind not in ("serial", "parallel", kind):
                raise Refusal(f"{loop.var.name} is already {loop.kind}", "split it to give its parts different kinds")
            return (mark(loop, facts, kind, written=True),)

        chosen = self.loops(name)
        self._change(chosen, change)
        self.blame[name.text] = directive.span
        check_axes(self.body)

    def _stage(self, directive: Directive, tensor: str, at: set[Var], scope: Scope, name: str, along: set[Var]) -> None:
        def work() -> None:
            how = Staging(tensor, self._final(at), scope, name, self.target, self._final(along))
            self.body = stage(self.body, self.facts, how)
            self.wasteful += [directive] * bool(how.wasted)

        known = dict.fromkeys([*sorted(s.name for s in uses(self.body) if isinstance(s, Buffer)), *self.copies])
        if tensor not in known:
            raise Refusal(f"the kernel uses no tensor {tensor}", _suggest(tensor, known))
        earlier = any(other.arguments[0] == directive.arguments[0] for _, other, _ in self.waiting)
        first = scope == "local" and tensor not in self.copies and not earlier  # before shared copies move the threads
        self.waiting.append(((1 if first else 2, 0), directive, work))
        self.copies.add(name)
        self.pinned |= at
        self.blame[name] = directive.span

    def _tensorize(self, directive: Directive, axes: list[set[Var]]) -> None:
        how = Tensorizing(self.target, self.kernel.fast_math)

        def before_copies() -> None:
            self.body = how.mark(self.body, self.facts, [self._final(axis) for axis in axes])
            if not how.depth:
                self.warnings.append(f"{directive} runs as plain loops: no matrix unit takes these types and extents")

        def after_copies() -> None:
            self.body = how.clear(self.body, self.facts, self.copies)

        self.waiting += [((1, -1), directive, before_copies), ((2, 1), directive, after_copies)]
        self.blame |= {var.name: directive.span for axis in axes for var in axis}

    def _inline(self, tensor: str) -> None:
        producer, rest = take_producer(tensor, self.source or (), self.kernel)
        self.source = remove_dead(inline(without(self.source or (), {producer.buffer}), self.facts, producer))
        self.body = remove_dead(inline(rest, self.facts, producer))

    def _compute_at(self, tensor: str, at: set[Var]) -> None:
        producer, rest = take_producer(tensor, self.source or (), self.kernel)
        self.body = compute_at(rest, self.facts, producer, at, self.target)

    def _pipeline(self, chosen: set[Var], stages: int | tuple[int, ...]) -> None:
        self.body = pipeline(self.body, self.facts, chosen, stages, self.copies, self.target)


def apply(kernel: Kernel, directives: Sequence[Directive], target: Target) -> Scheduling:
    check(
        "the schedule has {} directives", len(directives), MOST_DIRECTIVES, directives[-1].span if directives else None
    )

    def attempt(start: Kernel) -> Scheduling:
        scheduling = Scheduling(start, target)
        for directive in directives:
            scheduling.apply(directive)
        scheduling.finish()
        return scheduling

    try:
        return attempt(kernel)
    except CompileError as error:  # an arg-min can run in any order once it records positions, which costs time
        if not isinstance(error.__cause__, Dependence):
            raise
        if (body := record_positions(kernel.body, Facts.of(kernel))) == kernel.body:
            raise
        return attempt(replace(kernel, body=body))


def _default(argument: Argument) -> Name | int | tuple[int, ...]:
    if isinstance(argument, tuple):
        return tuple(item.choices[0] if isinstance(item, Tune) else item for item in argument)
    return argument.choices[0] if isinstance(argument, Tune) else argument


def _suggest(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, names := list(known), n=1)
    return f"did you mean {close[0]}?" if close else f"choose from: {', '.join(names)}"
