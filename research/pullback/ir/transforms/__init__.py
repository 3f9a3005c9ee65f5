"""From graph to graph: the reverse pass, batching, loops and rewrites."""
