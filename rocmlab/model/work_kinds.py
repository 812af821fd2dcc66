"""The kinds of work that are no ATen call, by the names that journals and answers give them."""

COMPILED, TRITON, EXTENSION, CUSTOM, GRAPH = "compiled", "triton", "extension", "custom", "graph"
PROGRAM = "program"  # the owner of a kernel that belongs to no installed package
