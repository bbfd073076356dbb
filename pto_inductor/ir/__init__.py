"""The kernel IR: types, nodes, the op table, and the passes that every target shares."""
