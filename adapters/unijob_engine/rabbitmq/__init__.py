"""RabbitMQ, for Celery and Dramatiq."""
