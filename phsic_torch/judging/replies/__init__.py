"""The Reranker: what it measures of a reply, how it is taught, and its search."""
