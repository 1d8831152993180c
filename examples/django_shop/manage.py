"""A shop that mails a receipt for each order, after the order is committed.

python manage.py migrate --run-syncdb
python manage.py runserver          # then POST email=... to /orders
python manage.py unijob worker
python -m aiosmtpd -n -l localhost:1025     # takes the mail, and prints it
"""

import os
import sys

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "site_config.settings")
    execute_from_command_line(sys.argv)
