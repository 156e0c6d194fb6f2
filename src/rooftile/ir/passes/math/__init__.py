"""Math functions as arithmetic that runs on SIMD lanes. docs/math.md gives their bounds."""
