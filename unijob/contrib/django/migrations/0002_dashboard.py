from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("unijob", "0001_initial")]

    operations = [
        migrations.CreateModel(
            name="Dashboard",
            fields=[("id", models.AutoField(primary_key=True, serialize=False))],
            options={"managed": False, "default_permissions": ("view", "change")},
        ),
    ]
