"""The ways in which a Triton kernel can be wrong, by the names that journals and answers give them."""

MISCOMPILED = "miscompiled"  # its source is right in its own dtypes, and the launch wrote something else
OVERFLOW = "overflow"  # a value on the way is too large for the dtype that the source gives it
LONG_SUM = "long sum"  # it adds up many terms in 16 bits
STRAY_READ, STRAY_WRITE = "stray read", "stray write"  # outside the memory of the pointer's argument
FALSE_HINT = "false hint"  # it tells the compiler something untrue, as with `tl.multiple_of`
NO_BARRIER = "no barrier"  # its threads may race, so the source or the compiler may be at fault
NO_OTHER = "no other"  # it uses masked lanes that are undefined, so again either may be at fault
OF_SOURCE = (OVERFLOW, LONG_SUM, STRAY_READ, STRAY_WRITE, FALSE_HINT)
SCRIPT_SAYS_WRONG = "WRONG: the kernel does not write what its source says"  # as its repro.py ends
