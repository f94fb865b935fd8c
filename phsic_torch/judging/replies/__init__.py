"""The Reranker: the signals of a reply, the judges that weigh them, their training and search."""
