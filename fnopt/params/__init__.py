"""Parameters: paths, trees, collections, packed buffers and summaries."""
