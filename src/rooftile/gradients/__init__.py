"""Records launches and ops for a backward pass: on an `rt.Tape`, or in torch's autograd.

| Module | Job |
|---|---|
| `calls`, `kernel_calls` | a launch or an op, as both recorders see it |
| `op_calls`, `op_rules` | a call of an op, and the ops that have gradients |
| `autograd`, `nodes`, `saved_tensors` | a node of torch's graph, and the contents that it needs |
| `tape`, `recording`, `reverse` | `rt.Tape`, its steps, and the pass back over them |
| `regions`, `contents`, `fingerprints` | a tape's memory: who overlaps whom, and what has changed |
| `transfers` | the gradient of a copy that goes through the host |
"""
