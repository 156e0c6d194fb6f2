"""What Python code is given in place of numbers and arrays, while a launch list is recorded.

Each stand-in has the value that it has in this call, so the code runs for real. Whatever the code
asks of one is noted as a guard, and whatever it computes from one as a step of the list.
"""
