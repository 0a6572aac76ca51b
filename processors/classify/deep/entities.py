"""Names and places by capital letters, a list of given names and the words around them."""

import re
from typing import NamedTuple

from processors.classify.names import GIVEN_NAMES, NOT_PEOPLE, PARTICLES, TITLES, plain


class Entity(NamedTuple):
    cls: str
    rule: str
    start: int
    end: int


_UPPER, _LOWER = "A-ZÀ-ÖØ-ÞČĎĐŁŘŚŠŻŽ", "a-zß-öø-ž"
_WORD = (
    rf"[{_UPPER}](?:[{_LOWER}]++(?:-?[{_UPPER}][{_LOWER}]++)?|'[{_UPPER}][{_LOWER}]++"
    rf"|\.(?= ))(?:(?<=Mr|Ms|Dr)\.|(?<=Mrs)\.)?"
)
_CAPITALIZED = re.compile(
    rf"(?<![\w/@.#-]){_WORD}(?: (?:(?:{'|'.join(sorted(PARTICLES))}) ){{0,2}}{_WORD}){{0,7}}(?![\w@(])"
)
_WORDS = re.compile(r"\S+")

# Given names that are as often something else, so that they count only with a family name or an introduction.
_AMBIGUOUS = frozenset(
    """ada alexa amber aria aurora bill bob cara charlotte chuck cora daisy dale dean don drew earl
    ed fritz gene grace holly hazel iris ivy jan jesus jordan joy julia lance lily lin luna
    madison mark max maya miles mina misty morgan pat penny ray rob roman rose ruby sage
    salvador santiago sandy sue victoria violet wade""".split()  # noqa: SIM905
)
_NOT_A_NAME = NOT_PEOPLE | frozenset(
    """monday tuesday wednesday thursday friday saturday sunday january february march april may
    june july august september october november december sir madam all everyone there world
    valued dear hi hello thanks thank we you it this that a an in on at to from with if as by is
    are please date email phone address subject id""".split()  # noqa: SIM905
)
_INTRODUCES = re.compile(
    r"(?i)\b(?:dear|hi|hello|name is|named|i am|i'm|attn:?|signed(?: by)?:?"
    r"|(?:regards|sincerely|cheers|thanks|best),"
    r"|(?:written|prepared|approved|reviewed|submitted|reported) by:?|(?:spoke|met|meeting) with|assigned to"
    r"|patient:?|name:|president|senator|judge|professor|officer|attorney"
    r"|colleague|friend|wife|husband)\s{1,6}\Z"
)
_SPEAKS = re.compile(r",? (?:said|says|told|wrote|who|was born|and (?:his|her))\b")
_LIVES = re.compile(
    r"\b(?:liv(?:es?|ed|ing)|resid(?:es?|ed|ing)|born|raised|grew up"
    r"|based|moved|relocated) (?:in|to|at|near) \Z"
)
_SAINT = re.compile(r"\b(?:San|Santa|St\.?|Saint|Fort|Lake|Mount|Port) \Z")


def find(text: str) -> list[Entity]:
    found: list[Entity] = []
    family_names: set[str] = set()
    for run in _CAPITALIZED.finditer(text):
        if entity := _person(text, run, family_names):
            found.append(entity)
            family_names.add(text[entity.start : entity.end].rpartition(" ")[2])
        elif _LIVES.search(text, max(0, run.start() - 16), run.start()):
            found.append(Entity("location", "location.context", *run.span()))
    return found


def _person(text: str, run: re.Match[str], family_names: set[str]) -> Entity | None:
    words = list(_WORDS.finditer(text, *run.span()))
    forms = [plain(word[0]).rstrip(".") for word in words]
    for index, form in enumerate(forms):
        if form in TITLES or (form in _NOT_A_NAME and len(words[index][0].rstrip(".")) > 1):
            continue
        stop = next(
            (i for i in range(index + 1, len(forms)) if len(forms[i]) > 1 and forms[i] in _NOT_A_NAME),
            len(forms),
        )
        start, several = words[index].start(), stop - index > 1
        if stop < len(forms) and forms[stop] in NOT_PEOPLE:
            return None  # an organization's or a street's name
        before = max(0, start - 24)
        if (
            form in GIVEN_NAMES
            and (several or form not in _AMBIGUOUS)
            and not _SAINT.search(text, before, start)
        ):
            rule = "person.given_name"
        elif (
            (index and forms[index - 1] in TITLES)
            or words[index][0] in family_names
            or (stop - index == 3 and len(forms[index + 1]) == 1)
            or (len(form) > 1 and stop - index <= 3 and _INTRODUCES.search(text, before, start))
            or (stop - index == 2 and _SPEAKS.match(text, run.end()))
        ):
            rule = "person.context"
        else:
            continue
        return Entity("person", rule, start, words[min(stop, index + 4) - 1].end())
    return None
