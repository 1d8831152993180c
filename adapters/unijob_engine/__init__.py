"""What several adapters share about one broker. Private to unijob: nothing here is a public interface."""
