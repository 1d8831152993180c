from django.db import transaction
from django.http import JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST

from shop.jobs import send_receipt
from shop.models import Order


@require_POST
@transaction.atomic
def place_order(request):
    order = Order.objects.create(email=request.POST["email"])
    send_receipt.enqueue(order)  # sent when this view commits, and dropped if it fails
    return JsonResponse({"order": order.pk}, status=201)


urlpatterns = [path("orders", place_order)]
