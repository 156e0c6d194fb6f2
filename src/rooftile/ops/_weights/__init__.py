"""Products with weights that are packed or quantised, where reading them is most of the work.

| Module | Job |
|---|---|
| `words` | quantised ints in 32-bit words |
| `panels`, `packing` | a CPU's layout, and `ops.pack` |
| `activations` | the left operand as dense floats, or as blocks of bytes |
| `on_panels`, `on_rows` | the kernels, for a `PanelMatrix` and for a `Quantized` as it is stored |
| `products` | which of them a call takes |
"""
