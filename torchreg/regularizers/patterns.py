"""Choose parameters by name."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from ..errors import InputError
from ..wrapped.layout import Layout

Patterns = str | Sequence[str]


def _exempting_word(layout: Layout, name: str, shared: bool) -> str | None:
    """What a pattern must say to penalise a bias, or to put an `unshared` parameter under a `shared` strength."""
    owner, _, own = name.rpartition(".")
    if "bias" in own.split("_"):
        return "bias"
    return own if shared and own in getattr(type(layout.model.get_submodule(owner)), "unshared", ()) else None


def as_list(patterns: Patterns) -> list[str]:
    listed = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    for pattern in listed:
        if not isinstance(pattern, str):
            raise InputError(
                f'Parameters are chosen by name, such as "weight" or "encoder.*", not by a {type(pattern).__name__}. '
                "A strength goes to Regularized(strength=)."
            )
    return listed


def matching(layout: Layout, patterns: Patterns) -> list[str]:
    """Trained parameters that a shell-style pattern names, or whose module it names."""
    names = [name for name, _ in layout.model.named_parameters(remove_duplicate=False)]
    chosen = set()
    for pattern in as_list(patterns):
        found = [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not found:
            raise InputError(f"No parameter matches {pattern!r}. {suggestion(pattern, names)}")
        chosen |= {id(layout.model.get_parameter(name)) for name in found}
    return [name for name, parameter in layout.trained.items() if id(parameter) in chosen]


def selected(layout: Layout, params: Patterns | None, exclude: Patterns | None, shared: bool) -> tuple[str, ...]:
    """Biases are exempt unless a pattern in `params` says "bias", or `exclude` is empty."""
    names = list(layout.trained) if params is None else matching(layout, params)
    exempt = set(matching(layout, exclude or []))
    if exclude is None or exclude:
        words = {name: word for name in names if (word := _exempting_word(layout, name, shared))}
        for word in set(words.values()):
            wanted = matching(layout, [pattern for pattern in as_list(params or []) if word in pattern])
            exempt |= {name for name in words if words[name] == word and name not in wanted}
    names = [name for name in names if name not in exempt]
    if not names:
        raise InputError(
            "No parameter is penalised: those chosen are all frozen, excluded or biases. "
            "Change params= or exclude=; exclude=() penalises biases too."
        )
    return tuple(names)


def suggestion(word: str, known: Iterable[str]) -> str:
    known = list(known)
    close = [name for name in known if name.casefold() == word.casefold()] or get_close_matches(word, known, n=3)
    return f"Did you mean {' or '.join(map(repr, close))}?" if close else f"Known: {', '.join(known[:12])}."
