"""Commands that check an environment, or work with the results in a run folder.

Each of `check`, `compare`, `export`, `rescore` and `survey` is one command. In a package, start
with the function in its `command` module.
"""
