"""Django. Add `unijob.contrib.django` to INSTALLED_APPS."""
