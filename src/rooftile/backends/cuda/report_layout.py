"""The 64-bit words of device memory in which kernels leave faults and printed values.

A record is a launch's number, a message's index and then that message's fields. A launch's number
is never 0, and its high bits tell which kernel it ran.
"""

from rooftile.ir.messages import MAX_FIELDS

CLAIMED = 0  # set by the first unit to fail, which then fills in the record at FAULT
LAST_FAILED = 1  # the number of the launch in which a unit failed most recently
PRINTED = 2  # how many words of records have been offered to the space at PRINTS
FAULT = 3
PRINTS = FAULT + 2 + MAX_FIELDS
PRINT_WORDS = 1 << 20
WORDS = PRINTS + PRINT_WORDS

KERNEL_SHIFT = 40
