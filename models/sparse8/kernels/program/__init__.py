"""Runs a whole network from compiled code, as a list of instructions over packed rows.

instructions   the records, and `Operation`, which describes an instruction to Python
interpreter    the loops over phases, tiles and samples, which threads share
layers         quantization, int8 and float layers, and layer norm
rowwise        embedding lookups, arithmetic, activations and reductions
by_sample      attention and pooling, which see all of a sample's tokens
"""
