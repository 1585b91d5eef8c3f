"""Draws schedules for a kernel, trying each directive as it goes so that most of them are accepted."""

from contextlib import suppress
from itertools import combinations, count, pairwise
from random import Random

from tkc.ir.analysis.accesses import placed
from tkc.ir.directives.apply import ARRANGING, Scheduling
from tkc.ir.directives.bind import AXES
from tkc.ir.errors import CompileError
from tkc.ir.nodes import Alloc, Buffer, For
from tkc.ir.schedule import Directive, Name
from tkc.ir.walk import breaks, declared, is_static, loops, uses


class Author:
    def __init__(self, random, kernel, target):
        self.random, self.pick = random, random.choice
        self.state, self.directives, self.numbers = Scheduling(kernel, target), [], count()
        self.scratch = [s.buffer.name for s, _ in placed(kernel.body) if isinstance(s, Alloc) and s.buffer.shape]
        self.selects = any(b.name.startswith("label") for b in declared(kernel.body))  # then a refusal may not be final

    def chance(self, probability):
        return self.random.random() < probability

    def add(self, name, *arguments, results=0):
        """Gives the names of the results. A directive that is refused is seldom kept."""
        made = tuple(f"x{next(self.numbers)}" for _ in range(results))
        directive = Directive(name, tuple(Name(a) if isinstance(a, str) else a for a in arguments), made)
        if name not in ARRANGING:
            self.state.make_zeros_explicit()
        before = self.state.body
        with suppress(CompileError):
            self.state.apply(directive)
            self.directives.append(directive)
            return made
        self.state.body = before
        self.directives += [directive] * self.chance(0.5 if self.selects else 0.06)
        return ()

    def name(self, var):
        namesakes = list(dict.fromkeys(loop.var for loop in loops(self.state.body) if loop.var.name == var.name))
        alone = len(namesakes) > 1 and var in namesakes and self.chance(0.7)
        return Name(var.name, namesakes.index(var) if alone else None)

    def chain(self):
        """Loops that are nested in one another, outermost first."""
        chains = [
            [step for step in (*path, stmt) if isinstance(step, For)]
            for stmt, path in placed(self.state.body)
            if isinstance(stmt, For) and not any(loops(stmt.body))
        ]
        return self.random.choices(chains, [len(chain) ** 2 for chain in chains])[0] if chains else []

    def tensors(self, name):
        bodies = [loop.body for loop in loops(self.state.body) if loop.var.name == str(name).partition("[")[0]]
        return sorted({s.name for b in bodies for s in uses(b) - declared(b) if isinstance(s, Buffer) and s.shape})

    def split(self, loop, **parts):
        parts = {role: self.pick(extents) for role, extents in parts.items()}
        parts = {role: extent for role, extent in parts.items() if extent}
        made = self.add("split", loop, *parts.values(), results=len(parts) + 1) if parts else ()
        return dict(zip(["outer", *parts], made)) or {"outer": loop}

    def anything(self):
        if not (chain := self.chain()):
            return
        names = [self.name(loop.var) for loop in chain]
        loop, at = self.pick(names), self.random.randrange(len(names))
        tensor, factor = self.pick(self.tensors(loop) or ["Z"]), self.pick([1, 2, 2, 3, 4, 4, 5, 8])
        match self.pick("split split tile fuse reorder reorder bind bind bind mark mark stage stage rare".split()):
            case "split":
                self.split(loop, a=[factor], b=[0, 0, 2, 3])
            case "tile" if names[at + 1 :]:
                self.add("tile", names[at], self.pick(names[at + 1 :]), factor, self.pick([2, 4]), results=4)
            case "fuse" if names[at + 1 :]:
                self.add("fuse", *names[at : at + self.pick([2, 2, 3])], results=1)
            case "reorder" if names[1:]:
                self.add("reorder", *self.random.sample(names, self.random.randint(2, len(names))))
            case "bind":
                self.add("bind", loop, self.pick(AXES))
            case "mark":
                known = all(x.independent for x in loops(self.state.body) if x.var.name == loop.text)
                # otherwise `parallel` might be a false promise
                self.add(self.pick(["unroll", "vectorize", *["parallel"] * known]), loop)
            case "stage" if tensor != "Z":
                scope, along = self.pick(["local", "local", "shared", "global"]), names[-1:] * self.chance(0.1)
                self.add("stage", tensor, loop, scope, *along, results=1)
                if self.chance(0.2):
                    self.add("pipeline", loop, self.pick([2, 3]))
            case "rare" if self.chance(0.5):
                work = [stmt for stmt in chain[at].body if not isinstance(stmt, Alloc)]
                self.add("pipeline", names[at], tuple(sorted(self.pick([0, 1, 2]) for _ in work)))
            case "rare" if self.chance(0.4):
                self.add("pad", loop, *[factor][: factor % 3])
            case "rare":
                self.add("distribute", loop)

    def restructure(self):
        """One of the directives that change which loops there are."""
        tops = [self.name(stmt.var) for stmt in self.state.body if isinstance(stmt, For)]
        names = [self.name(loop.var) for loop in self.chain()]
        match self.pick(["merge", "skew", "claim", "segments"]):
            case "merge" if tops[1:]:
                self.add("merge", *self.pick(list(pairwise(tops))))
            case "skew" if names[1:]:
                self.add("skew", *self.pick(list(combinations(names, 2))), self.pick([1, 2]))
            case "claim" | "segments" as directive if names:
                self.add(directive, self.pick(names))

    def rework(self):
        """One of the directives that change a loop's variables and results."""
        if names := [self.name(loop.var) for loop in self.chain()]:
            self.add(self.pick(["absorb", "duplicate", "subtotal"]), self.pick(names[-2:]))

    def unorder(self):
        """The directives that free a loop of repeated work, of its `break` and of its variables."""
        for loop in self.chain()[self.pick([0, 0, 1]) :][:1]:
            self.add("tabulate" if is_static(loop.stop) else "cap", self.name(loop.var))
            if breaks(loop.body):
                self.add("seek", self.name(loop.var))
            if not loop.independent:
                self.add("relay", self.name(loop.var), self.pick([1, 2, 3, 8]))

    def merge(self):
        """Two loops in a row with one range, at any depth. Few kernels have them until a loop is distributed."""
        if chain := self.chain():
            self.add("distribute", self.name(self.pick(chain).var))
        bodies = (self.state.body, *(loop.body for loop in loops(self.state.body)))
        pairs = (pair for body in bodies for pair in pairwise(s for s in body if isinstance(s, For)))
        if alike := [(a, b) for a, b in pairs if (a.start, a.stop) == (b.start, b.stop)]:
            self.add("merge", *(self.name(loop.var) for loop in self.pick(alike)))

    def tiles(self, gpu):
        """What a person would write: blocks, threads and a register tile, around a staged loop."""
        chain = self.chain()
        band = [loop for loop in chain if loop.independent][: self.pick([1, 2, 2])]
        rest = [loop for loop in chain if not any(loop is other for other in band)][:1]
        axes = [self.split(self.name(loop.var), v=[0, 0, 2], t=[2, 3, 4] if gpu else [0], i=[0, 2, 4]) for loop in band]
        spread = self.chance(0.4) or not band  # the loop that is left shares its work too
        depth = {}
        for loop in rest:
            depth = self.split(self.name(loop.var), k=[0, 2, 3, 4], t=[2, 4, 6, 8] if spread and gpu else [0], i=[0, 4])
        order = [axis.get(role) for role in ("outer", "v", "t") for axis in axes]
        order += [*depth.values(), *(axis.get("i") for axis in axes)]
        if len(order := [name for name in order if name]) > 1 and self.chance(0.85):
            self.add("reorder", *order)
        for axis, letter in zip([*[depth] * (spread and bool(depth)), *axes[::-1]], "xyz"):
            if axis is not depth or self.chance(0.4):
                self.add("bind", axis["outer"], f"block.{letter}")
            for role, kind in ("v", "vthread"), ("t", f"thread.{letter}"):
                if role in axis:
                    self.add("bind", axis[role], kind)
            if "i" in axis and self.chance(0.7):
                self.add("vectorize" if letter == "x" else "unroll", axis["i"])
        if "k" in depth and self.chance(0.4):
            self.add("unroll", depth["k"])
        home = axes[-1].get("t", axes[-1]["outer"]) if axes else None
        for tensor in self.tensors(home):
            if tensor[0] == "Y" and self.chance(0.5):
                self.add("stage", tensor, home, "local")
            elif tensor in self.scratch and self.chance(0.7):
                self.add("compute_at", tensor, self.pick([home, axes[-1]["outer"]]))
        at, staged = depth.get("outer") or (axes[-1]["outer"] if axes else None), False
        for tensor in self.tensors(at):
            if self.chance(0.5 if tensor[0] == "X" else 0.1):
                copy = self.add("stage", tensor, at, "shared" if gpu else self.pick(["local", "global"]), results=1)
                staged |= tensor[0] == "X"
                if copy and "k" in depth and self.chance(0.3):
                    self.add("stage", copy[0], depth["k"], "local")
        if staged and depth and not spread and self.chance(0.6):
            self.add("pipeline", at, self.pick([2, 2, 3]))


def draw_schedule(random, kernel, target):
    author = Author(aside := Random(str(random.getstate())), kernel, target)  # so that other draws stay as they are
    if (lot := aside.random()) < 0.2:
        author.restructure()
    elif lot < 0.24:
        author.merge()
    elif lot > 0.8:
        author.rework()
    elif 0.6 < lot < 0.75:
        author.unorder()
    elif 0.5 < lot < 0.55 and (chain := author.chain()):
        author.add("expand", author.name(chain[-1].var))
    author.random, author.pick = random, random.choice
    if author.scratch and author.chance(0.4) and (chain := author.chain()):
        author.add("alternate", author.name(random.choice(chain[:2]).var), 1 + len(kernel.params) % 2)
        if author.chance(0.5):
            author.add("inline", random.choice(author.scratch))
    plausible = author.chance(0.6)
    for _ in range(random.choice([0, 0, 0, 1] if plausible else [1, 2, 3, 4, 5, 6])):
        author.anything()
    if plausible:
        author.tiles(target.kind == "gpu")
        for _ in range(random.choice([0, 0, 1])):
            author.anything()
    return tuple(author.directives)
