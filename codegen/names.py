"""Users' names and prose, made safe in every dialect."""

import re
import unicodedata
from collections.abc import Container
from functools import cache

# Keywords, types and macros of C, C++, OpenCL C and GLSL, and the built-ins that function bodies use.
_WORDS = frozenset(
    """
    alignas alignof and and_eq asm auto bitand bitor break case catch class co_await co_return co_yield compl complex
    concept const const_cast consteval constexpr constinit continue decltype default defined delete do dynamic_cast
    else enum explicit export extern false for friend goto if imaginary inline main mutable namespace new noexcept not
    not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return signed
    sizeof static static_assert static_cast struct switch template this thread_local throw true try typedef typeid
    typename typeof typeof_unqual union unsigned using virtual void volatile while xor xor_eq
    addrspace_cast constant generic global kernel kernel_exec local pipe read_only read_write vec_step write_only
    active attribute buffer cast centroid coherent common demote devicecoherent discard external filter fixed flat highp
    in inout input interface invariant layout lowp mediump noinline nonprivate nontemporal noperspective out output
    packed partition patch precise precision queuefamilycoherent readonly resource sample shadercallcoherent shared
    smooth subgroupcoherent subroutine superp terminateInvocation uniform unroll varying workgroupcoherent writeonly
    blockDim blockIdx gridDim threadIdx warpSize assert errno i386 linux math_errhandling stderr stdin stdout unix
    INFINITY MAXFLOAT NAN NDEBUG NULL EOF VULKAN
    abs acos asin atan2 barrier ceil clamp clz cos erf exp exp2 expm1 fabs floor fma fmax fmin fmod isinf isnan log
    log1p log2 max min popcount pow rint rsqrt sin sqrt tan tanh any bitCount bitfieldExtract inversesqrt
    memoryBarrierBuffer roundEven subgroupShuffle
    """.split()
)
_FAMILIES = re.compile(
    r"""
    (u?(char|short|int|long|longlong)|bool|half|float|double|quad)(\d+(x\d+)?)?
    | ([bdfhiu]|[fiu]\d+|bf16)?(vec\d|mat\d(x\d)?) | (\w*(int|float|char|e\dm)\d+|image\w+|wchar|size|event|sampler)_t
    | (M|[A-Z][A-Z0-9]+)_(\w*[A-Z]\w*|\d+_\d+)(?<!_)
    | ([iu]|f16|[iu]64)?(sampler|image|texture|subpassInput)(\dD\w*|Cube\w*|Buffer|Shadow|MS)? (?<!image)
    | (fabs|fma|fmin|fmax|r?sqrt|exp|exp2|expm1|log|log2|log1p|a?sin|a?cos|tanh?|atan2|erf|floor|ceil|rint|pow|fmod)f
    | atomic[A-Z]\w* | \w+BitsTo\w+ | (un)?pack[A-Z]\w*\dx\d+ | (cuda|hip|Vk)[A-Z]\w* | CU[a-z]\w*
    | \w+_(table|as_[iuf]\d+(x\d)?)
    """,
    re.VERBOSE,
)
_PREFIXES = re.compile(r"\d|(tk|gl|GL|cl|cles|as|get|make|native|atom|atomic|convert|sub_group|spirv|pocl)_")


def _ascii(character: str) -> str:
    if character.isascii():
        return character if character.isalnum() else "_"
    if unicodedata.combining(character):
        return ""
    word = re.split("[ -]", unicodedata.name(character, "u"))[-1]
    return word.capitalize() if character.isupper() else word.lower()


@cache
def identifier(name: str) -> str:
    """The nearest ASCII name that means nothing to any compiler.

    It is no helper's (`tk_...`), table's (`..._table`) or view's (`..._as_f32x4`) either.
    """
    text = "".join(map(_ascii, unicodedata.normalize("NFKD", name)))
    text = re.sub("_+", "_", text)[:64].strip("_") or "unnamed"
    if _PREFIXES.match(f"{text}_" if text in ("tk", "gl", "GL") else text):
        text = f"v_{text}"
    return f"{text}_" if text in _WORDS or _FAMILIES.fullmatch(text) else text


def fresh(name: str, taken: Container[str]) -> str:
    """`identifier(name)`, numbered if that is taken."""
    text, number = identifier(name), 1
    while text in taken:
        number += 1
        text = identifier(f"{identifier(name)[:56]}_{number}")
    return text


def comment(text: str) -> str:
    """Line comments that hold `text`, whatever is in it."""
    lines = ("".join(c if c.isprintable() else " " for c in line) for line in text.splitlines())
    # A backslash at the end of a line, or its trigraph, would continue the comment onto the next.
    return "\n".join(f"// {line}".replace("??/", "?? /").rstrip("\\ ") for line in lines)
