"""From a compiled call that was judged wrong to its lines, its stage, a fix and a script."""
