"""The intermediate representation: structured regions, immutable values, and slots."""
