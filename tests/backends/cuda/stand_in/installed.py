"""Importing this puts the stand-in in the driver's place, for the life of the process."""

from tests.backends.cuda.stand_in.driver import StandIn

STAND_IN = StandIn()
