"""Tasks, a harness and a reward together. Start with `environment`.

`loading` finds one by its address, `mixture` joins several, and `presets` swaps the harness.
"""
