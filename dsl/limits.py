"""The limits on a source file, each far above real use. They keep every refusal quick."""

CHARACTERS = 1_000_000  # in a file
NESTING = 100  # of blocks, brackets and operators in the text
BLOCKS = 64  # loops and branches inside each other, once `def`s are inlined
CALLS = 32  # `def`s, or constants, that wait on each other
STEPS = 50_000  # expressions in one kernel, once `def`s are inlined
PASSES = 16  # over a kernel, to settle the types of its variables
LITERAL_BITS = 1024  # of an integer while constants are folded
RANK = 32  # axes of a tensor
