import re
from processors.classify.page import START, Page, Rule

_CARD = re.compile(START + rb"\d(?:[ -]?\d){12,18}\b")


def _card(page: Page, end: int) -> None:
    if found := _CARD.match(page.text, end - 13):
        d = [int(c) for c in found[0].decode() if c.isdigit()][::-1]
        if (sum(d[::2]) + sum(sum(divmod(2 * x, 10)) for x in d[1::2])) % 10 == 0:
            page.add_number("credit_card", "credit_card.luhn", *found.span())


RULES = [Rule(rb"[^0-9.][2-6]\d{3}[\d -]{9}", _card)]
