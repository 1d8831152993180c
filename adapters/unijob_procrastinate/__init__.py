"""`procrastinate+postgresql://`: jobs in Procrastinate's queue, on PostgreSQL alone.

It uses nothing of unijob but `unijob.adapter` and `unijob.errors`, so it is also the example for other adapters.
"""

from unijob_procrastinate.adapter import ProcrastinateAdapter

__all__ = ["ProcrastinateAdapter"]
