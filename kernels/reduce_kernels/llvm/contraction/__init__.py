"""The register-blocked walk of a contraction, for any program.

A *tile* is one vector of columns by some rows of outputs. For each step along the reduced axis, a
square of every column input stays in registers while all the tile's rows pass over it. Each row
folds the step into one state, and pushes that onto a binary counter of its own.

With AVX2 a tile of a float32 program is *wide* instead: `panels` folds many vectors of columns.

`walk` finds the tiles and is the same for every program. It calls the vector loops of `loops`, and
reads what to do from a `table`.
"""
