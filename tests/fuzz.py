"""Coverage-guided fuzzing of the parser and the checker: `python tests/fuzz.py FOLDER -max_total_time=300`.

The corpus grows in the folder, which starts with the programs of the tests. Other options are libFuzzer's.
"""

import random
import re
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tkc.dsl", "tkc.ir"]):
    import tkc.dsl
    import tkc.ir.driver  # noqa: F401

from test_fuzz import mutated, sample_programs, survives

from tkc import cache


def mutate(data, most, seed):
    """Mostly changes words and lines, since few changes of bytes get past the parser."""
    rng, text = random.Random(seed), data.decode(errors="replace")
    if (dice := rng.random()) < 0.15:
        return atheris.Mutate(data, most)
    if dice < 0.4:
        lines, at = text.split("\n"), rng.randrange(text.count("\n") + 1)
        line = rng.choice(rng.choice([text, rng.choice(SAMPLES)]).split("\n"))
        lines.insert(at, re.match(r" *", lines[at])[0] + line.lstrip())
        return "\n".join(lines).encode()[:most]
    return mutated(rng, text).encode()[:most]


if __name__ == "__main__":
    SAMPLES, corpus = sample_programs(), Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for number, sample in enumerate(SAMPLES):
        (corpus / f"sample-{number}").write_text(sample, "utf-8")
    cache.remember = lambda _key, make: make()  # a hit would hide the code that is being measured
    options = [sys.argv[0], f"-artifact_prefix={corpus}/", "-timeout=60", *sys.argv[1:]]
    atheris.Setup(options, lambda data: survives(data.decode(errors="replace")), custom_mutator=mutate)
    atheris.Fuzz()
