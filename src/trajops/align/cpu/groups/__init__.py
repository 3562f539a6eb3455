"""The kernel of the plain steps. Read `layout.py` and `../cells.py` first, and then follow a call:

plan        chooses its layout
kernel      prepares a group, and sweeps its tiles a pass at a time
costs       gives a pass its costs and takes its weights, from matrices or through `channels`
"""
