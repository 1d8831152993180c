"""Sending: from a call to an envelope in the adapter's hands."""
