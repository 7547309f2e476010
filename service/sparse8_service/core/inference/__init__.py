"""From a request's arrays to its answer: checks, admission, batching and running."""
