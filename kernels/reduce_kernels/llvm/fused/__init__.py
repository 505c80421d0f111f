"""The walk for maps, for reductions whose combine is plain, and for chains of them.

A *row* is the elements that differ only along the reduced dims, and a *tile* is a few neighbouring
rows. A *pass* runs one program on one tile: it is a map, or a fold, which leaves each row's state.
A *phase* deals its tiles to the threads, and each thread takes a tile through all the phase's
passes while the tile is in its cache.
"""
