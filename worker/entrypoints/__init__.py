"""The programs that jobs/launch.py starts, and the Celery app."""
