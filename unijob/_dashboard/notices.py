"""An action leaves its receipt in a cookie, and the page that follows shows it."""

from urllib.parse import quote, unquote

import msgspec
from flask import g, request
from werkzeug import Response

from unijob._dashboard.receipts import Receipt, receipts

_COOKIE = "unijob_notice"
_LONGEST_TEXT = 400
_UNREAD_FOR = 60  # seconds, after which it would tell of something long past


def leave(response: Response, receipt: Receipt, ticket: str = "") -> None:
    """`ticket` leads to the later receipts of an action that is still at work."""
    short = msgspec.structs.replace(receipt, text=receipt.text[:_LONGEST_TEXT])
    lasts = None if receipt.kind == "working" else _UNREAD_FOR
    value = quote(msgspec.json.encode((ticket, short)))
    response.set_cookie(_COOKIE, value, lasts, path=_path(), httponly=True, samesite="Strict")


def to_show() -> Receipt | None:
    if _COOKIE not in request.cookies:
        return None
    g.has_shown_the_notice = True
    try:
        ticket, receipt = msgspec.json.decode(unquote(request.cookies[_COOKIE]), type=tuple[str, Receipt])
    except msgspec.DecodeError:
        return None
    if receipt.kind != "working":
        return receipt
    latest = receipts().get(ticket)
    if not latest:  # another process has it, and there is no store to ask
        return Receipt("warn", "That has begun, and its end cannot be seen from here.")
    g.has_shown_the_notice = latest.kind != "working"
    return latest


def forget_what_was_shown(response: Response) -> Response:
    if g.get("has_shown_the_notice"):
        response.delete_cookie(_COOKIE, _path())
    return response


def _path() -> str:
    return request.script_root or "/"
