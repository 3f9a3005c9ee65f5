"""Each operation of the graph, as one record with its meaning, its rules and its instruction."""
