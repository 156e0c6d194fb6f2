"""The custom ops `torch.ops.rooftile.*`. Importing `definitions` registers them."""
