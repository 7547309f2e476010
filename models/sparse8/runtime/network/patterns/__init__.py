"""Finds the nodes that a kernel of ours can stand for.

A pattern is taken only if nothing else reads the tensors inside it. What depends on a call's
shapes is checked by its step, at each call.
"""
