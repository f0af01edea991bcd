"""The numba kernels that train and evaluate every kind of machine.

A *word* is 64 bits in an int64, and a *tile* is eight words in one SIMD vector. A *bank* is the
clauses of one output, or of all outputs if the machine is coalesced. Clauses are processed in
*blocks* of 64, as a mask with a bit per clause, and in *groups* of eight, one per tile lane.
"""
