"""unijob's own engine, which runs jobs from a URL: a broker, composed with a backend's message format and worker.

It exists because the backends' own transports lose jobs. An attached adapter borrows its delays and its failed set.
Nothing here is a public interface.
"""
