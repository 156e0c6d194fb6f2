"""The effort `auto` for a ranked function: answer at once, and tune only what pays for it.

| Module | Job |
|---|---|
| `choice` | gives a call its config, and the tuner its turns |
| `account` | one key in this process: its calls, and the order of configs that keeps its bits |
| `slices` | one step of a tuning |
"""
