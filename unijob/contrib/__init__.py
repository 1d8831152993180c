"""Integrations. Each imports its own library, and the core imports none of them."""
