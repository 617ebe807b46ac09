"""Numbers, vectors and polynomials as text that the parser reads back."""

from collections import Counter
from collections.abc import Sequence
from decimal import Context, Decimal
from fractions import Fraction

from flint import fmpq

from measureflow.learnability.algebra import Terms
from measureflow.learnability.subspaces import Vector, primitive


def as_fraction(number: fmpq) -> Fraction:
    return Fraction(int(number.p), int(number.q))


def as_rational(number: Fraction) -> fmpq:
    return fmpq(number.numerator, number.denominator)


def write_exactly(number: Fraction) -> str:
    # Python's own str refuses numbers of over 4,300 digits.
    return str(as_rational(number))


def write_roughly(number: Fraction) -> str:
    rounded = Context(prec=4).divide(Decimal(number.numerator), Decimal(number.denominator))
    return f"{rounded:g}"


def write_number(number: Fraction) -> str:
    """Exactly, with the decimal beside it where that helps; only the decimal if it is long."""
    exact = write_exactly(number)
    if len(exact) > 40:
        return f"about {write_roughly(number)}"
    return exact if len(exact) <= 3 or "/" not in exact else f"{exact} ({write_roughly(number)})"


def write_polynomial(terms: Terms, names: Sequence[str]) -> str:
    text = []
    for monomial, c in sorted(terms.items(), key=lambda term: (len(term[0]), term[0])):
        factors = [names[i] + (f"^{e}" if e > 1 else "") for i, e in Counter(monomial).items()]
        if abs(c.p) != 1 or not factors:
            factors.insert(0, str(abs(c.p)))
        text += [" - " if c < 0 else " + ", "*".join(factors), f"/{c.q}" if c.q != 1 else ""]
    return ("-" if text[0] == " - " else "") + "".join(text[1:]) if text else "0"


def write_form(vector: Vector, names: Sequence[str]) -> str:
    return write_polynomial({(i,): c for i, c in vector.items()}, names)


def write_direction(vector: Vector, names: Sequence[str]) -> str:
    """A direction as a linear form: with whole coefficients if they are short, else rounded."""
    whole = primitive(vector)
    if max(map(abs, whole.values())) < 10_000:
        return write_form(whole, names)
    largest = max(vector.values(), key=abs)
    parts = [f"{write_roughly(as_fraction(c / largest))}*{names[i]}" for i, c in vector.items()]
    return " + ".join(parts).replace("+ -", "- ")
