from unijob_contract import jobs  # noqa: F401
