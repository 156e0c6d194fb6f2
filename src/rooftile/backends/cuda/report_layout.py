"""The 64-bit words of device memory in which kernels leave faults and printed values.

A record is a launch's number, a message's index and then that message's fields. A launch's number
is never 0, and its high bits tell which kernel it ran. A kernel adds up two parameters for it,
`launch` and `*turn`, so that a graph's nodes need not change from one replay to the next.
"""

from rooftile.ir.messages import MAX_FIELDS

MAX_LAUNCHES = 4096  # that the host keeps notes of
RECORD_WORDS = 2 + MAX_FIELDS  # of a fault
FAULT_RECORDS = 64

FAULTS = 0  # how many launches have failed
PRINTED = 1  # how many words of records have been offered to the space at PRINTS
FAILED = 2  # the number of each launch that has failed, at that number modulo MAX_LAUNCHES
RECORDS = FAILED + MAX_LAUNCHES  # of the first launches to fail, from the first unit of each
PRINTS = RECORDS + FAULT_RECORDS * RECORD_WORDS
PRINT_WORDS = 1 << 20
ZEROS = PRINTS + PRINT_WORDS  # two words that nothing writes
TRASH = ZEROS + 2  # and two that nothing reads
WORDS = TRASH + 2

KERNEL_SHIFT = 40
