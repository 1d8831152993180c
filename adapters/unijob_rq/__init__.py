"""unijob on RQ."""

from unijob_rq.attached import RQAdapter, run

__all__ = ["RQAdapter", "run"]
