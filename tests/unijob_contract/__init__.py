"""The contract that every adapter keeps, as tests on real workers. `unijob_contract.suite` runs it on yours."""
