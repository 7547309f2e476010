"""The vector type, LLVM primitives and the compile cache."""
