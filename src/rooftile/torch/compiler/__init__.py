"""The back end of `torch.compile`: an ATen graph becomes launch lists, between torch's own ops.

| Module | Job |
|---|---|
| `backend`, `decompositions` | the entry point, which has AOTAutograd trace each graph |
| `explaining` | `rooftile.torch.explain` |
| `compiled`, `splitting` | a graph as segments and the ops that stay in torch |
| `in_place` | spares a write by index two copies of its tensor |
| `segments`, `freezing` | a segment's launch list, and what it keeps of frozen weights |
| `fusion` | epilogues, and dead steps |
| `lowering`, `traced` | applies the rules to the graph's nodes |
| `rules` | what each ATen op means |
| `building` | tensors that fuse until something needs them in memory |
| `steps` | kernels and ops, on views of buffers |
| `terms`, `memory`, `sizes` | an element's expression, buffers and views, and symbolic sizes |
| `kernels` | the kernels that trace a formula |
"""
