"""Bridges to other frameworks: one module or package each, imported only when it is used.

Start with the one that is named after the framework. `serving` has what `pentagym serve` shares
between protocols, and `trainers` what TRL, Unsloth and verl share. `children`, `pipes` and
`requirements` are for those that run in another Python. No environment bridge imports another.
"""
