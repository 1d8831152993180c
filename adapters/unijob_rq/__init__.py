"""unijob on RQ."""

from unijob_rq.adapter import RQAdapter, run

__all__ = ["RQAdapter", "run"]
