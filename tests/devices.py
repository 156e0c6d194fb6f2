"""The devices that the conformance suite and the differential test run on."""

DEVICES = ["cpu", "sim"]
