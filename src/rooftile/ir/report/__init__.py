"""Says why a kernel is slow: what a target made of each line, and what would help.

| Module | Job |
|---|---|
| `outcome` | what a target made of a program, and that of any GPU |
| `findings` | that, and the program's 64-bit floats, as remarks on the user's lines |
| `text` | the page that `.compile(...).report` holds |
"""
