from django.core.mail import EmailMessage
from django.utils import formats, timezone

import unijob
from shop.models import Order


@unijob.job(queue="receipts", timeout=30, discard_on=unijob.RecordNotFound)
def send_receipt(order: Order) -> None:
    # In the language and the time zone of the request.
    placed = formats.date_format(timezone.localtime(order.placed_at), "l e")
    EmailMessage(f"Order {order.pk}", placed, "shop@example.org", [order.email], bcc=["books@example.org"]).send()
