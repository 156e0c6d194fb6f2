"""Write a compute kernel once in Python; run it at the hardware's roofline."""
