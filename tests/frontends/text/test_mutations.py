"""Damaged source text gives a result or a `ProgramError`, and never any other exception."""

import collections
import math
import random
import re

import jax
import pytest
from programs import random_program

import densor

pytestmark = pytest.mark.filterwarnings("ignore::densor.DensorWarning")

PROGRAMS = 8
MUTANTS = 100  # The number of mutants of each program.
RUNS = 2  # This many of each program's mutants are compiled and run on each back end.
SMALL = 10**6  # A mutant is run only if it has at most this many terms, and elements of a result.

TOKEN = re.compile(r"\s+|\d+\.?\d*|\w+|(?:[+*]=!?|=!|[<>=!]=|&&|\|\||->)|.", re.DOTALL)
WORDS = (
    *("def", "where", "in", "exists", "size", "min", "max", "inf", "nan", "exp", "pow", "abs", "tgamma", "y0"),
    *("float", "double", "float32", "float16", "int", "int64", "uint8", "bool", "i", "j", "N3", "t0", "x0", "f"),
)
OPERATORS = ("+", "-", "*", "/", "%", "<", ">=", "==", "!=", "&&", "||")
ASSIGNMENTS = ("=", "+=", "+=!", "*=", "*=!", "min=", "max=!", "logsumexp=", "logsumexp=!", "argmin=!", "argmax=")
PUNCTUATION = (*"(){}[],;:?!.#'\"\\@$^&|~`", "->", "<=>", "()", "\n", "\r\n", "\t")
ODD = "σ−×·≤²٣０ａℕß（，“😀\0\x0b\x0c\x1b\x7f\x85\xa0\u0301\u200b\u2028\u202e\ufeff\ud800\U0010ffff"
NUMBERS = (
    *("0", "1", "2", "3", "-1", "007", "1000", "0.0", ".5", "3.", "1e3", "2E-3", "1e", "1e999", "1e-999", "0x10"),
    *map(str, (2**31 - 1, 2**31, 2**32, 2**63 - 1, 2**63, 2**64, 10**40)),
    "9" * 5000,
)


def rearranged(rng, pieces, insertions):
    at, other = rng.randrange(len(pieces)), rng.randrange(len(pieces))
    match rng.choice(("delete", "insert", "replace", "swap", "swap neighbours", "duplicate", "cut")):
        case "delete":
            del pieces[at]
        case "insert":
            pieces.insert(at, rng.choice(insertions))
        case "replace":
            pieces[at] = rng.choice(insertions)
        case "swap":
            pieces[at], pieces[other] = pieces[other], pieces[at]
        case "swap neighbours":
            pieces[at], pieces[at - 1] = pieces[at - 1], pieces[at]
        case "duplicate":
            pieces[at:at] = pieces[at : at + rng.choice((1, 1, 4, 20))] * rng.choice((1, 1, 300))
        case "cut":
            del pieces[at : at + rng.choice((2, 5, len(pieces)))]
    return "".join(pieces)


def of_characters(rng, source):
    return rearranged(rng, list(source), (*ODD, *PUNCTUATION, *"e0_ -="))


def of_tokens(rng, source):
    return rearranged(rng, TOKEN.findall(source), (*WORDS, *OPERATORS, *ASSIGNMENTS, *PUNCTUATION, *NUMBERS))


def of_lines(rng, source):
    lines = source.splitlines(keepends=True)
    return rearranged(rng, lines, lines)


def like_for_like(rng, source):
    """Make a change that mostly keeps the syntax, and so reaches the later stages."""
    pattern, choices = rng.choice(
        [
            (r"\b\d+\.?\d*", NUMBERS),
            (r"\b\d+\.?\d*", NUMBERS),
            (r"\b[i-l]\b", ("i", "j", "k", "l", "0", "-i", "i + j", "i * j", "i / 2", "i % 0", "1.0", "i < j")),
            (r"\b[xnmteN]\d+\b", re.findall(r"\b[xnmteN]\d+\b", source)),
            (r"\b[a-z]\w{2,}\b", WORDS),
            (r"(?<= )(?:[-+*/%<>]|[<>=!]=|&&|\|\|)(?= )", OPERATORS),
            (r"(?<= )(?:[+*]|[a-z]*)=!?(?= )", ASSIGNMENTS),
        ]
    )
    if not (found := list(re.finditer(pattern, source))):
        return source
    match = rng.choice(found)
    return source[: match.start()] + rng.choice(choices) + source[match.end() :]


def mutated(rng, source):
    for _ in range(rng.choice((1, 1, 1, 2, 3))):
        (mutate,) = rng.choices((of_characters, of_tokens, of_lines, like_for_like), (3, 3, 1, 6))
        source = mutate(rng, source) if source else source
    return source


def is_small(source, results):
    """Return whether the mutant is safe to run. Even a small result may still be a sum over a huge range."""
    bounds = re.findall(r"\d+", " ".join(re.findall(r"\bin\b[^,\n]*", source)))
    sizes = [leaf.size for leaf in jax.tree.leaves(results)]
    return max([math.prod(max(float(bound), 1) for bound in bounds), *sizes]) <= SMALL


def outcome(source, program, backends):
    """Return how far `source` gets: "define" or "call" if it is refused there, and else "traced" or "ran"."""
    stage, arrays = "define", list(program.inputs.values())

    def function(backend):
        kernel = densor.define(source, backend=backend)
        return jax.jit(lambda *arrays: kernel(*arrays, *program.static_sizes))

    def types(results):
        return [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(results)]

    try:
        traced = function("xla")
        stage = "call"
        results = jax.eval_shape(traced, *arrays)
        if not backends or not is_small(source, results):
            return "traced"
        for backend in backends:
            assert types(jax.block_until_ready(function(backend)(*arrays))) == types(results)
    except densor.ProgramError:
        return stage
    except Exception as error:
        error.add_note(f"shapes: {[a.shape for a in arrays]}\nsource: {source!a:.5000}")
        raise
    return "ran"


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_mutant_gives_a_result_or_a_program_error(seed):
    rng, program = random.Random(seed), random_program(seed)
    original, seen = program.source, collections.Counter()
    with jax.enable_x64(program.dtype == "float64"), jax.default_device(jax.devices("cpu")[0]):
        for _ in range(MUTANTS):
            if (source := mutated(rng, original)) != original:
                seen[outcome(source, program, ("cpu", "xla") if seen["ran"] < RUNS else ())] += 1
    assert seen["define"] and seen["traced"] + seen["ran"], f"the mutants were all alike: {seen}"
