from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    operations = [
        migrations.CreateModel(
            name="OutboxRow",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("prefix", models.CharField(max_length=64)),
                ("backend", models.CharField(max_length=200)),
                ("envelope", models.TextField()),
                ("owner", models.CharField(max_length=16, null=True)),
                ("due", models.FloatField(null=True)),
            ],
            options={"db_table": "unijob_outbox", "default_permissions": ()},
        ),
    ]
