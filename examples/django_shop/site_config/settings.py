import os

SECRET_KEY = "only an example"
DEBUG = True
ALLOWED_HOSTS = ["localhost", "127.0.0.1", "testserver"]
ROOT_URLCONF = "shop.views"
INSTALLED_APPS = ["unijob.contrib.django", "shop"]
MIDDLEWARE = ["django.middleware.locale.LocaleMiddleware"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

UNIJOB = {"backend": os.environ.get("UNIJOB_URL") or "huey+sqlite:///jobs.db"}

# send_mail() only enqueues; the worker talks to this server.
EMAIL_BACKEND = "unijob.contrib.django.mail.EmailBackend"
EMAIL_PORT = int(os.environ.get("SMTP_PORT", "1025"))
