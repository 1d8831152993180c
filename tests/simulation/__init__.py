"""A seeded simulation of the real core and store, on a clock and threads of its own.

`stories` draws what happens, `world` plays it, `invariants` judges the `history`, and `search` shrinks a story that
fails. `scheduler` supplies time, threads and processes, and `services` the broker and the way to the store.
"""
