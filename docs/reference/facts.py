"""The sentence that ends the comment of every public call. index.md defines its words, as in:

Local; no wait; no errors.
Collective, between steps; waits for the ranks; fails on all: io; fails here: invalid_argument.
"""

from __future__ import annotations

import re

SENTENCE = re.compile(
    r"(?P<scope>Local|Collective[^;.]*); (?:no wait|waits for (?P<waits>[^;]+)); "
    r"(?:no errors|(?=fails)(?:fails on all: (?P<all>[^;.]+))?(?:; )?"
    r"(?:fails here: (?P<here>[^;.]+))?)\.$"
)


def _errors(names: str) -> str:
    return re.sub(r"(?:^|(?<=, ))(\w+)(?=,|$)", r"`\1`", names)


def split(comment: str) -> tuple[str, str]:
    """A comment without that sentence, and the sentence as a table, or "" if there is none."""
    starts = [found.start() for found in re.finditer(r"\b(Local|Collective)\b", comment)]
    for start in reversed(starts):
        if facts := SENTENCE.match(" ".join(comment[start:].split())):
            return comment[:start].rstrip(), _table(facts)
    return comment, ""


def _table(facts: re.Match[str]) -> str:
    is_collective = facts["scope"] != "Local"
    failures = []
    if facts["all"]:
        failures.append(f"On all ranks: {_errors(facts['all'])}.")
    if facts["here"]:
        failures.append(f"On this rank: {_errors(facts['here'])}.")
    kind = "collective" if is_collective else "call that waits" if facts["waits"] else "call"
    lead = "Also with" if failures else "Only with"
    failures.append(f'{lead} \\ref errors "the errors of any {kind}".')
    rows = {
        "Collective": facts["scope"].replace("Collective", "Yes", 1) if is_collective else "No",
        "Waits for": facts["waits"] or "nothing",
        "Fails": " ".join(failures),
    }
    cells = "".join(f"<dt>{name}</dt><dd>{text}</dd>" for name, text in rows.items())
    return f'<dl class="facts">{cells}</dl>'
