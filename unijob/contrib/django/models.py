from django.db import models

from unijob._enqueue.outbox import TABLE


class OutboxRow(models.Model):
    """It is here for the migration. unijob writes the table by SQL, so that no signal or router hears of it."""

    id = models.CharField(max_length=32, primary_key=True)
    prefix = models.CharField(max_length=64)
    backend = models.CharField(max_length=200)
    envelope = models.TextField()
    owner = models.CharField(max_length=16, null=True)
    due = models.FloatField(null=True)

    class Meta:
        db_table = TABLE
        default_permissions = ()


class Dashboard(models.Model):
    """It has no table, and is here for its permissions."""

    id = models.AutoField(primary_key=True)

    class Meta:
        managed = False
        default_permissions = ("view", "change")
