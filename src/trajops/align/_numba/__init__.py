"""The CPU bodies.

`strips/`, `across/`, `subsequence.py`, `tangent.py` and `smallest.py` each serve a purpose of their own, and
`job.py` serves all. The other files are the kernel of the plain steps. Read `layout.py` and `cells.py` first,
and then follow a call:

    body        sends it to a kernel
    plan        chooses its layout, by `estimate` and `timings`
    groups      prepares a group's memory (`working`) and its bands (`borders`), and orders its tiles
    tiles       sweeps one tile, a pass at a time
    costs       gives a pass its costs and takes its weights, in one of three ways:
                `few_channels` with `packing`, `many_channels`, or `matrices`
"""
