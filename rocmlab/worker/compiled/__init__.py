"""Compiled regions: their calls are intercepted, judged against the uncompiled function, and narrowed."""
