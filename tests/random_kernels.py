"""Draws kernels as text. Values are small integers, so that sums are exact in any order and ties are common."""

from contextlib import contextmanager
from random import Random
from typing import NamedTuple

TABLE = 5  # the elements of a tensor that is indexed by data


class Loop(NamedTuple):
    name: str
    extent: str  # the variable is less than this


class Tensor(NamedTuple):
    name: str
    shape: tuple[str, ...]


class Writer:
    def __init__(self, random):
        self.random, self.pick = random, random.choice
        aside = Random(str(random.getstate()))  # so that other seeds keep their kernels
        self.wider = aside.random() > 0.84
        self.carrying = 0.2 < aside.random() < 0.3
        self.type = self.pick(["f32", "f32", "i32"])
        self.params, self.lines, self.depth = {}, [], 1
        self.readable, self.variables, self.count = [], [], 0
        self.extents = ["M", "N", "K", "M", "N", "K", *map(str, random.sample([1, 2, 3, 4, 6, 8], 2))]

    def chance(self, probability):
        return self.random.random() < probability

    def name(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    def line(self, *texts):
        self.lines += ["    " * self.depth + text for text in texts]

    @contextmanager
    def block(self, head):
        self.line(head + ":")
        visible = self.readable[:], self.variables[:]
        self.depth += 1
        yield
        self.depth -= 1
        self.readable, self.variables = visible

    @contextmanager
    def loop(self, loops, extent=None):
        """Without an extent, the loop may also be triangular, strided or as long as the data says."""
        name, bounds = "ijklmnpq"[len(loops)], extent
        if extent is None:
            bounds = extent = self.pick(self.extents)
            if self.chance(0.25):
                outer = self.pick(loops) if loops else Loop("1", "2")
                bounds, extent = self.pick(
                    [
                        (f"{outer.name} + 1", outer.extent),
                        (f"{outer.name}, {extent}", extent),
                        (f"1, {extent}", extent),
                        (f"0, {extent}, 2", extent),
                        (f"{extent} - 1, -1, -1", extent),
                        (f"min({outer.name} + 2, {extent})", extent),
                        (self.position(loops), str(TABLE)),
                        (f"{self.position(loops)}, {self.position(loops)}", str(TABLE)),
                        (f"min(steps, {extent})", extent),
                    ]
                )
        kind = self.pick(["parallel", "unroll", "vectorize"]) if self.chance(0.02) else "range"
        with self.block(f"for {name} in {kind}({bounds})"):
            yield [*loops, Loop(name, extent)]

    @contextmanager
    def nest(self, loops, extents):
        if not extents:
            yield loops
            return
        with self.loop(loops, extents[0]) as inner, self.nest(inner, extents[1:]) as innermost:
            yield innermost

    @contextmanager
    def perhaps_guarded(self, loops, probability=0.2):
        if self.chance(probability):
            with self.block(f"if {self.condition(loops)}"):
                yield
        else:
            yield

    def tensor(self, stem, shape, mode="", dtype=None):
        narrow = ["f16", "i8", "f32"] if self.type == "f32" else ["i8", "i16", "u8"]
        dtype = dtype or (self.pick(narrow) if not mode and self.chance(0.15) else self.type)
        name = self.name(stem)
        self.params[name] = f"{mode} {name}: {dtype}{subscript(shape)}".strip()
        return name

    def result(self, loops, *more, dtype=None):
        """An element of a new result, which is different for each iteration of the loops."""
        axes = self.random.sample(loops, len(loops)) if self.chance(0.25) else loops
        if dtype is None and self.chance(0.08):
            dtype = self.pick(["f64", "f16"]) if self.type == "f32" else self.pick(["i8", "u16", "i64"])
        shape = [axis.extent for axis in (*axes, *more)]
        name = self.tensor("Y", shape, self.pick(["out", "out", "inout"]), dtype)
        return name + subscript(axis.name for axis in (*axes, *more))

    def some(self, loops, most=3):
        chosen = self.random.sample(loops, min(len(loops), self.random.randint(1, most))) or [Loop("0", "1")]
        return chosen if self.chance(0.3) else sorted(chosen)

    def position(self, loops):
        """An index that the data chooses."""
        axes = self.some(loops, 2)
        return self.tensor("I", [axis.extent for axis in axes], dtype="i32") + subscript(axis.name for axis in axes)

    def index(self, loop, loops):
        (i, n), (j, m) = loop, self.pick(loops or [loop])
        if self.chance(0.7):
            return loop
        if self.chance(0.12):
            return Loop(self.position(loops), str(TABLE))
        return Loop(
            *self.pick(
                [
                    (f"{i} + 1", f"{n} + 2"),
                    (f"{n} - 1 - {i}", n),
                    (f"2 * {i}", f"2 * {n}"),
                    (f"{i} // 2", n),
                    (f"{i} % 3", "3"),
                    (f"{i} + {j}", f"{n} + {m}"),
                    (f"{i} * ({m}) + {j}", f"({n}) * ({m})"),
                    (f"min({i} + 1, {n} - 1)", n),
                ]
            )
        )

    def near(self, tensor, loops):
        """A read of a tensor at or beside the loops' own element, if they fit its shape."""
        indices, tests = [], []
        for extent in tensor.shape:
            fitting = [loop.name for loop in loops if loop.extent == extent]
            if not fitting:
                return None
            i = self.pick([name for name in fitting if name not in indices] or fitting)
            shifts = [(f"{i} - 1", [f"{i} > 0"]), (f"{i} + 1", [f"{i} + 1 < {extent}"]), (f"{extent} - 1 - {i}", [])]
            index, test = self.pick(shifts) if self.chance(0.3) else (i, [])
            indices.append(index)
            tests += test
        read = tensor.name + subscript(indices)
        return f"({read} if {' and '.join(tests)} else 0)" if tests else read

    def read(self, loops):
        if self.readable and self.chance(0.5) and (found := self.near(self.pick(self.readable[-3:]), loops)):
            return found
        axes = [self.index(loop, loops) for loop in self.some(loops)]
        shape = tuple(axis.extent for axis in axes)
        self.readable.append(Tensor(name := self.tensor("X", shape), shape))
        read = name + subscript(axis.name for axis in axes)
        return read if self.type == "i32" or ": f" in self.params[name] else f"f32({read})"

    def value(self, loops, depth=1):
        if depth and self.chance(0.7):
            a, b = self.value(loops, depth - 1), self.value(loops, depth - 1)
            if self.chance(0.1):
                return f"({a} if {self.condition(loops)} else {b})"
            return self.pick([f"{a} * {b}", f"{a} * {b}", f"({a} + {b})", f"abs({a} - {b})", f"max({a}, {b})"])
        if self.variables and self.chance(0.3):
            return self.pick(self.variables)
        if loops and self.chance(0.08):
            return f"{self.type}({self.pick(loops).name})"
        if self.chance(0.05):
            self.params["gain"] = f"gain: {self.type}"
            return "gain"
        return self.read(loops)

    def condition(self, loops):
        if not loops or self.chance(0.4):
            return f"{self.read(loops)} > 0"
        (i, n), (j, _) = self.pick(loops), self.pick(loops)
        return self.pick([f"{i} > 0", f"{i} % 2 == 0", f"{i} <= {j}", f"{i} + {j} < {n}", f"{i} != 2", f"{n} > 3"])

    def update(self, cell, loops):
        op = self.pick(
            ["+", "+", "+", "+", "-", "min", "max", "*", *("^|&" if self.type == "i32" else ["fmin", "fmax"])]
        )
        value = f"{self.type}(1 if {self.read(loops)} > 0 else -1)" if op == "*" else self.value(loops)
        self.line(f"{cell} = {op}({cell}, {value})" if op.isalpha() else f"{cell} {op}= {value}")

    def variable(self, loops):
        self.line(f"{(name := self.name('a'))}: {self.type} = {self.value(loops, 0) if self.chance(0.3) else 0}")
        return name

    def statements(self, loops):
        kinds = [self.store] * 2 + [self.reduction] * 3 + [self.contraction] * 3 + [self.scratch] * 2
        kinds += [self.arg_min, self.scan, self.compaction, self.scatter, self.search, self.recurrence, self.stepping]
        kinds += [self.crossing, self.interior, self.revisiting] * 4 * self.wider
        idioms = [self.carried, self.finding, self.masked, self.bordered, self.counted, self.walking, self.repeating]
        kinds += [self.carried, self.ragged, *idioms] * 8 * self.carrying
        for _ in range(self.pick([1, 1, 1, 1, 2])):
            if len(loops) < 2 and self.chance(0.6) and len(self.lines) < 12:
                with self.loop(loops) as inner, self.perhaps_guarded(inner, 0.1):
                    self.statements(inner)
            else:
                self.pick(kinds)(loops)

    def store(self, loops):
        if self.wider and self.chance(0.3):
            self.line(f"{(name := self.name('a'))} = {self.value(loops)}")
            self.variables.append(name)
        with self.loop(loops) as inner:
            cell = self.result(inner)
            with self.perhaps_guarded(inner):
                self.line(f"{cell} = {self.value(inner, 2)}")
            if self.chance(0.2):
                self.update(cell, inner)

    def reduction(self, loops):
        names = [self.variable(loops) for _ in range(self.pick([1, 1, 2]))]
        self.line(f"{(flag := self.name('flag'))} = {self.chance(0.5)}")
        with self.nest(loops, [None] * self.pick([1, 1, 1, 2])) as inner, self.perhaps_guarded(inner):
            for name in names:
                self.update(name, inner)
            if self.chance(0.15):
                self.line(f"{flag} = {flag} {self.pick(['or', 'and'])} {self.condition(inner)}")
        self.variables += names
        self.line(*[f"{self.result(loops, dtype='bool')} = {flag}"] * (flag in self.lines[-1]))
        if self.chance(0.3):
            self.store(loops)
        self.line(f"{self.result(loops)} = {' + '.join(names)}")

    def contraction(self, loops):
        with self.nest(loops, [None] * (self.pick([2, 3]) - len(loops) or 1)) as inner, self.perhaps_guarded(inner):
            kept = inner[:-1] if self.chance(0.6) else sorted(self.random.sample(inner, len(inner) - 1))
            self.update(self.result([self.index(loop, inner) for loop in kept] if self.chance(0.15) else kept), inner)

    def arg_min(self, loops):
        best, label = self.variable(loops), self.name("label")
        self.line(f"{label} = {self.pick([-1, 0, 7])}")
        with self.nest(loops, [None] * self.pick([1, 1, 2])) as inner, self.perhaps_guarded(inner):
            self.line(f"{(key := self.name('d'))}: {self.type} = {self.value(inner)}")
            test = f"{key} {self.pick(['<', '<=', '>', '>='])} {best}"
            if self.chance(0.2):
                test = f"{key} < {best} or ({key} == {best} and {inner[-1].name} < {label})"
            with self.block(f"if {test}"):
                self.line(f"{best} = {key}", f"{label} = {inner[-1].name}")
        self.line(f"{self.result(loops, dtype='i64')} = {label}", f"{self.result(loops)} = {best}")

    def scan(self, loops):
        total, inclusive = self.variable(loops), self.chance(0.5)
        with self.nest(loops, [None] * self.pick([1, 1, 1, 2])) as inner:
            output = f"{self.result(inner)} = {total}"
            self.line(*[output] * (not inclusive))
            with self.perhaps_guarded(inner):
                self.update(total, inner)
            self.line(*[output] * inclusive)
        if self.chance(0.4):
            self.line(f"{self.result(loops)} = {total}")

    def compaction(self, loops):
        self.line(f"{(count := self.name('count'))} = 0")
        with self.loop(loops) as inner, self.block(f"if {self.condition(inner)}"):
            self.line(f"{self.result(loops, Loop(count, inner[-1].extent))} = {self.value(inner)}", f"{count} += 1")
        self.line(f"{self.result(loops, dtype='i64')} = {count}")

    def scatter(self, loops):
        with self.loop(loops) as inner, self.perhaps_guarded(inner):
            cell = self.result(loops[: self.pick([0, 1, 2])], Loop(self.position(inner), str(TABLE)))
            if self.chance(0.8):
                self.update(cell, inner)
            else:
                self.line(f"{cell} = {self.value(inner)}")

    def search(self, loops):
        total = self.variable(loops)
        if self.chance(0.5):
            self.line(f"{(left := self.name('left'))} = {self.position(loops)}")
            with self.block(f"while {left} > 0"):
                self.line(f"{left} -= 1")
                self.update(total, loops)
                if self.chance(0.4):
                    self.contraction(loops)
        else:
            with self.loop(loops) as inner:
                self.update(total, inner)
                with self.block(f"if {self.condition(inner)}"):
                    self.line(self.pick(["break", "break", "continue"]))
                if self.chance(0.4):
                    self.store(inner)
        self.line(f"{self.result(loops)} = {total}")

    def recurrence(self, loops):
        """Elements depend on their neighbours, so that some orders of the loops are right and others wrong."""
        with self.nest(loops, [None] * (self.pick([1, 2]) if len(loops) < 2 else 1)) as inner:
            axes = inner[-self.pick([1, 2, 3]) :]
            shape = tuple(axis.extent for axis in axes)
            tensor = Tensor(self.tensor("Y", shape, self.pick(["inout", "out"])), shape)
            for _ in range(self.pick([1, 1, 2])):
                cell = tensor.name + subscript(axis.name for axis in axes)
                self.line(f"{cell} = ({self.near(tensor, axes)} + {self.value(inner, 0)}) % 7")
            if self.chance(0.3):
                self.line(f"{self.result(inner)} = {self.near(tensor, axes)}")

    def scratch(self, loops):
        """A producer, and consumers of it."""
        shape = tuple(self.pick(self.extents) for _ in range(self.pick([1, 2]) if len(loops) < 2 else 1))
        scope = self.pick(["shared ", "local "]) if self.chance(0.2) and all(map(str.isdigit, shape)) else ""
        self.line(f"{(name := self.name('T'))}: {scope}{self.type}{subscript(shape)}")
        with self.nest(loops, shape) as inner, self.perhaps_guarded(inner, 0.1):
            cell = name + subscript(loop.name for loop in inner[len(loops) :])
            if self.chance(0.3):
                with self.loop(inner) as innermost:
                    self.update(cell, innermost)
            else:
                self.line(f"{cell} = {self.value(inner)}")
        self.readable.append(tensor := Tensor(name, shape))
        with self.nest(loops, shape + ("3",) * self.chance(0.2)) as inner:
            reads = " + ".join(self.near(tensor, inner[len(loops) :]) for _ in range(self.pick([1, 2])))
            self.line(f"{self.result(inner[: len(loops) + len(shape)])} {self.pick(['=', '+='])} {reads}")

    def crossing(self, loops):
        """One value goes to results along each of two loops, which may be one tensor."""
        with self.nest(loops, [self.pick(self.extents), None]) as inner, self.perhaps_guarded(inner):
            self.line(f"{(name := self.name('a'))} = {self.value(inner)}")
            self.variables.append(name)
            (*_, outer, last), cell = inner, self.result(inner[:-1])
            for _ in range(self.pick([1, 1, 2])):
                self.update(cell, inner)
            if outer.extent == last.extent and self.chance(0.6):
                head, _, tail = cell.rpartition(outer.name)
                self.line(f"{head}{last.name}{tail} {self.pick(['-=', '+=', '='])} {name}")
            else:
                self.update(self.result([*loops, last]), inner)

    def interior(self, loops):
        """Nests that leave a border of their scratch, and of their result."""
        shape = tuple(self.pick(self.extents) for _ in range(self.pick([1, 2, 2]) if not loops else 1))
        names = [self.name("T") for _ in range(self.pick([0, 1, 1, 2]))]
        self.line(*(f"{name}: {self.type}{subscript(shape)}" for name in names))
        for targets in filter(None, [names, [self.tensor("Y", [*(x.extent for x in loops), *shape], "out")]]):
            ends = [self.pick([("{}", ""), ("1, {} - 1", ""), ("{} - 2", " + 2"), ("{} - 3", " + 1")]) for _ in shape]
            with self.nest(loops, [bounds.format(n) for (bounds, _), n in zip(ends, shape)]) as inner:
                own = [Loop(loop.name, n) for loop, n in zip(inner[len(loops) :], shape)]
                cell = [x.name for x in loops if targets != names] + [x.name + e[1] for x, e in zip(own, ends)]
                reads = [self.near(Tensor(name, shape), own) for name in names if targets != names]
                with self.perhaps_guarded([*loops, *own], 0.15):
                    for name in targets:
                        value = " + ".join([self.value([*loops, *own]), *reads])
                        self.line(f"{name}{subscript(cell)} {self.pick(['=', '=', '+='])} {value}")

    def revisiting(self, loops):
        """A loop that sums along a row, and then adds to a row."""
        extent = self.pick(self.extents)
        row, total = self.result(loops, Loop("@", extent)), self.name("a")
        with self.loop(loops) as steps:
            self.line(f"{total}: {self.type} = 0")
            with self.loop(steps, extent) as inner:
                self.update(total, inner)
            with self.loop(steps, extent) as inner:
                self.line(f"{row.replace('@', inner[-1].name)} += {total} + {self.read(inner)}")

    def carried(self, loops):
        """Variables that a loop sets, updates and reads, each perhaps by way of those before it."""
        names = [self.variable(loops) for _ in range(self.pick([1, 1, 2, 3]))]
        with self.nest(loops, [None] * self.pick([1, 1, 1, 2])) as inner:
            for name in self.random.sample(names, len(names)):
                known = self.variables[:]
                self.variables += names[: names.index(name) + self.chance(0.05)] * 3
                for way in self.random.sample(["read", "set", "update", "select", "choose"], self.pick([1, 2, 2, 3])):
                    value = self.value(inner, 0)
                    if way == "update":
                        self.update(name, inner)
                    elif way == "read":
                        self.line(f"{self.result(inner)} = {name}")
                    elif way == "select":
                        self.line(f"if {value} {self.pick(['<', '>='])} {name}:", f"    {name} = {value}")
                    elif way == "choose":
                        self.line(f"{name} = {value} if {self.pick([f'{value} > {name}', f'{value} > 0'])} else {name}")
                    else:
                        with self.perhaps_guarded(inner, 0.6):
                            self.line(f"{name} = {value}")
                self.variables = known
        self.line(*(f"{self.result(loops)} = {name}" for name in names if self.chance(0.7)))

    def finding(self, loops):
        """A loop that stops at the first of something."""
        self.line(f"{(label := self.name('at'))} = -1")
        total = self.variable(loops)
        with self.loop(loops) as inner:
            if self.chance(0.4):
                self.update(total, inner)
            with self.block(f"if {self.condition(inner)} and {self.value(inner, 0)} > 1"):
                self.line(f"{label} = {inner[-1].name}", *[f"{total} += 1"] * self.chance(0.3), "break")
            self.line(*[f"{self.result(inner)} = {self.value(inner)}"] * self.chance(0.4))
        self.line(f"{self.result(loops, dtype='i64')} = {label}", f"{self.result(loops)} = {total}")

    def masked(self, loops):
        """Pairs of elements that a bit chooses, which may or may not overlap."""
        extent = self.pick(self.extents)
        row = self.result(loops, Loop("@", extent), dtype=self.type)
        bit = self.pick(["1", "2", "steps", "i64(steps)", "K"])
        mask = self.pick([f"(1 << {bit})"] * 4 + ["3", "4", "K"])
        with self.loop(loops, extent) as inner:
            i = inner[-1].name
            test = self.pick([f"{i} & {mask} == 0", f"{i} & {mask} != 0", f"{i} >> {bit} & 1 == {self.pick([0, 1])}"])
            other = self.pick([*(f"({i} {op} {mask})" for op in "|^+-"), f"({i} + {mask}) % {extent}"])
            with self.block(f"if {test} and 0 <= {other} < {extent}"):
                a, b = row.replace("@", i), row.replace("@", other)
                self.line(f"{a}, {b} = ({b} + 1) % 7, ({a} + {self.value(inner, 0)}) % 7")

    def bordered(self, loops):
        """Indices that wrap, reflect or stop at a border, and borders that get a value of their own."""
        with self.loop(loops, self.pick(self.extents)) as inner:
            (i, n), shift = inner[-1], self.pick([-2, -1, 1, 2, "steps"])
            row, at = self.tensor("X", [n], dtype=self.type), self.name("at")
            self.line(f"{at} = {i} + {shift}")
            ends = self.pick([("0", f"{n} - 1"), (f"{at} + {n}", f"{at} - {n}"), (f"-{at}", f"2 * {n} - 2 - {at}")])
            if self.chance(0.5):
                self.line(f"if {at} < 0:", f"    {at} = {ends[0]}", f"elif {at} >= {n}:", f"    {at} = {ends[1]}")
            index = self.pick([f"{at} % {n}", f"min(abs({at}), {n} - 1)", f"clamp({at}, 0, {n} - 1)"])
            test = self.pick([f"{i} == 0 or {i} == {n} - 1", f"{i} != 0", f"{i} < 2", f"{i} >= {n} - 1 or {i} == 3"])
            cell = self.result(inner)
            self.line(f"if {test}:", f"    {cell} = {self.value(inner)}", "else:", f"    {cell} = {row}[{index}]")

    def counted(self, loops):
        """Loops as C has them: over a flat index, or with a counter."""
        (i, j), m, n = "ijklmnpq"[len(loops) :][:2], self.pick(self.extents), self.pick(self.extents)
        flat = self.name("flat")
        if self.chance(0.5):
            with self.block(f"for {flat} in range({m} * {n})"):
                self.line(f"{i}, {j} = {flat} // {n}, {flat} % {n}")
                inner = [*loops, Loop(i, m), Loop(j, n)]
                self.update(self.result(self.pick([inner, inner[:-1], [*loops, Loop(flat, f"{m} * {n}")]])), inner)
            return
        first, test, step = self.pick([("0", f"< {m}", "+"), ("1", f"<= {m} - 1", "+"), (f"{m} - 1", ">= 0", "-")])
        self.line(f"{flat} = {first}")
        with self.block(f"while {flat} {test}"):
            self.update(self.result(loops), [*loops, Loop(flat, m)])
            self.line(f"{flat} {step}= {self.pick([1, 1, 2, 3])}")
        self.line(f"{self.result(loops, dtype='i64')} = {flat}")

    def walking(self, loops):
        """An index that steps through a flat tensor."""
        (m, n), step = (self.pick(self.extents) for _ in range(2)), self.pick([1, 1, 2])
        self.line(f"{(at := self.name('at'))} = {self.pick([0, 1])}")
        cell, early = self.result(loops, Loop(at, f"2 * ({m} + 1) * ({n} + 1)")), self.chance(0.5)
        with self.loop(loops, m) as rows:
            with self.loop(rows, n) as inner, self.perhaps_guarded(inner):
                self.line(*[f"{cell} = {self.value(inner)}", f"{at} += {step}"][:: -1 if early else 1])
            change = self.pick(["+= 1", "= 1", f"-= {n} // 2", f"+= {rows[-1].name} % 2"])
            self.line(*[f"{at} {change}"] * self.chance(0.4))
        self.line(f"{self.result(loops, dtype='i64')} = {at}")

    def repeating(self, loops):
        """Sums and powers that some of the loops around them do not change."""
        with self.nest(loops, [None, None]) as inner, self.perhaps_guarded(inner):
            some = self.some(inner, 2)
            name = self.variable(some)
            with self.loop(inner, self.pick(self.extents)) as innermost:
                self.update(name, [*some, innermost[-1]])
                if self.chance(0.15):
                    self.line(f"{self.result(innermost)} = {name}")
            exponent = self.pick([some[0].name, f"i64({self.read(some)})"])
            power = f"{self.type}(2 ** ({exponent} % 3))"
            power = f"({power} if {self.condition(inner)} else 0)" if self.chance(0.4) else power
            self.line(f"{self.result(inner)} = {name} + {power}")

    def ragged(self, loops):
        """A loop over the used part of a padded row, whose length may be wrong."""
        total, i = self.variable(loops), "ijklmnpq"[len(loops)]
        with self.block(f"for {i} in range({self.position(loops)})"):
            inner = [*loops, Loop(i, self.pick([str(TABLE), str(TABLE), "3"]))]
            self.pick([self.reduction, self.store])(inner)
            self.update(total, inner)
            if self.chance(0.3):
                cell = self.result(loops, Loop("@", str(TABLE + 1)))
                self.line(f"{cell.replace('@', i)} += {self.read(inner)}", f"{cell.replace('@', f'{i} + 1')} -= 1")
        self.line(f"{self.result(loops)} = {total}")

    def stepping(self, loops):
        """Computes a tensor from itself several times, through a second one."""
        shape = tuple(self.pick(self.extents) for _ in range(self.pick([1, 2]) if not loops else 1))
        old, new = Tensor(self.tensor("Y", shape, "inout"), shape), self.name("T")
        self.line(f"{new}: {self.type}{subscript(shape)}")
        bounds = [self.pick([extent, f"1, {extent} - 1"]) for extent in shape]
        with self.loop(loops, self.pick(["K", "2", "3"])) as timed:
            with self.nest(timed, bounds) as inner:
                own = [Loop(loop.name, extent) for loop, extent in zip(inner[len(timed) :], shape)]
                cell = subscript(loop.name for loop in own)
                self.line(f"{new}{cell} = ({self.near(old, own)} + {self.near(old, own)} + 1) % 7")
            with self.nest(timed, bounds):
                self.line(f"{old.name}{cell} = {new}{cell}")


def subscript(parts):
    return f"[{text}]" if (text := ", ".join(parts)) else ""


def draw_kernel(random):
    writer = Writer(random)
    writer.statements([])
    sizes = "sizes: u8[M, N, K], steps: i32"
    return "\n".join([f"kernel f({', '.join([sizes, *writer.params.values()])}):", *writer.lines, ""])
