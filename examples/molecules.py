"""A crystal of argon-like atoms melts, and every run on a CPU ends in the very same bits.

    python examples/molecules.py
    ROOFTILE_THREADS=1 python examples/molecules.py  # the same fingerprint

Atoms in a periodic box feel the Lennard-Jones force of those within `REACH`. To find them, the box
is cut into cells at least that wide, and each step sorts the atoms by cell. A cell's atoms are then
a run of the arrays, and an atom need only look through the 27 cells around it.

The motion is chaotic, so one rounding that differs soon changes everything. None does here. The
sort is stable, so the atoms' order does not depend on the threads, and each atom adds up its own
force in that order. Lengths, energies and masses are in units of an atom's own.
"""

import argparse
import hashlib
import sys
import time
from collections.abc import Sequence

import numpy as np

import rooftile as rt
from rooftile import ops

f32 = np.float32
DENSITY, REACH, STEP = 0.8442, 2.5, 0.005
ENERGY_AT_REACH = 4 * (REACH**-12 - REACH**-6)
LEAST_SIDE = 5  # in the crystal's cubes of four atoms: the box must be three cells wide
ATOMS_AT_ONCE = 8


@rt.struct
class Atoms:
    """`place` and `velocity` are [3, atoms], so that neighbours load as vectors."""

    name: rt.Tensor  # an atom's number at the start
    place: rt.Tensor
    velocity: rt.Tensor


@rt.struct
class Box:
    width: rt.f32
    cells: int  # along each side

    def cell_of(self, place):
        return np.minimum((place * (self.cells / self.width)).astype(np.int32), self.cells - 1)

    def number_of(self, x, y, z):
        return (x * self.cells + y) * self.cells + z


@rt.kernel
def drift(atoms, box, force: rt.Tensor, cell: rt.Tensor, step: rt.f32):
    """The first half of a velocity Verlet step."""
    i = rt.position()
    atoms.velocity[:3, i] += step / 2 * force[:3, i]
    place = atoms.place[:3, i] + step * atoms.velocity[:3, i]
    place -= box.width * np.floor(place / box.width)
    atoms.place[:3, i] = place
    cell[i] = box.number_of(*box.cell_of(place))


@rt.kernel
def reorder(atoms, cell: rt.Tensor, order: rt.Tensor, ordered, starts: rt.Tensor):
    """Put the atoms in the order of their cells, and note where each cell's run starts."""
    i = rt.position()
    old = order[i]
    ordered.name[i] = atoms.name[old]
    ordered.place[:3, i] = atoms.place[:3, old]
    ordered.velocity[:3, i] = atoms.velocity[:3, old]
    before = int(cell[order[i - 1]]) if i > 0 else -1
    for number in range(before + 1, int(cell[old]) + 1):  # with any empty cells between
        starts[number] = i
    if i == len(order) - 1:
        starts[int(cell[old]) + 1 :] = len(order)


@rt.function
def runs_near(box, place, starts):
    """Runs of atoms in the 27 cells around a place, each with the shift to its nearest copy."""
    x, y, z = (int(at) for at in box.cell_of(place))
    for near in range(9):
        near_x, near_y = x + near // 3 - 1, y + near % 3 - 1
        column = box.number_of(near_x % box.cells, near_y % box.cells, 0)
        # Three cells along z are one run, or two if they go round the box.
        for turn in range((z - 1) // box.cells, (z + 1) // box.cells + 1):
            low = max(z - 1 - turn * box.cells, 0)
            high = min(z + 2 - turn * box.cells, box.cells)
            shift = box.width * f32([near_x // box.cells, near_y // box.cells, turn])
            yield int(starts[column + low]), int(starts[column + high]), shift


@rt.kernel
def kick(atoms, box, starts: rt.Tensor, force: rt.Tensor, energy: rt.Tensor, step: rt.f32):
    """Find each atom's force and its share of the energy, and finish the step."""
    i = rt.position()
    place = atoms.place[:3, i].copy()
    push_x = push_y = push_z = potential = rt.vector(f32(0), ATOMS_AT_ONCE)
    for start, stop, shift in runs_near(box, place, starts):
        for first in range(start, stop, ATOMS_AT_ONCE):
            other = rt.i32(first) + rt.i32(rt.vector(range(ATOMS_AT_ONCE)))
            there = other < rt.i32(stop)
            x, y, z = (
                place[axis] - atoms.place.load((axis, first), ATOMS_AT_ONCE, there) - shift[axis]
                for axis in range(3)
            )
            squared = x * x + y * y + z * z
            felt = there & (other != rt.i32(i)) & (squared < REACH**2)
            inverse = rt.where(felt, 1 / squared, 0)
            sixth = inverse * inverse * inverse
            strength = (48 * sixth - 24) * sixth * inverse
            push_x, push_y, push_z = (
                push_x + strength * x,
                push_y + strength * y,
                push_z + strength * z,
            )
            potential += rt.where(felt, 4 * sixth * (sixth - 1) - ENERGY_AT_REACH, 0)
    push = f32([sum(push_x), sum(push_y), sum(push_z)])
    velocity = atoms.velocity[:3, i] + step / 2 * push
    force[:3, i], atoms.velocity[:3, i] = push, velocity
    energy[0, i], energy[1, i] = velocity @ velocity / 2, sum(potential) / 2


class Simulation:
    def __init__(self, place: np.ndarray, velocity: np.ndarray, width: float) -> None:
        """`place` and `velocity` are [atoms, 3]."""
        count, cells = len(place), int(width / REACH)
        if cells < 3:
            raise ValueError(f"the box is {width:.3g} wide, but must be at least {3 * REACH}")
        self.box = Box(f32(width), cells)
        fields = np.arange(count, dtype=np.int32), f32(place.T), f32(velocity.T)
        self.atoms, self.spare = (
            Atoms(*(rt.asarray(field.copy()) for field in fields)) for _ in range(2)
        )
        self.cell, self.starts = rt.empty(count, rt.i32), rt.empty(cells**3 + 1, rt.i32)
        self.force, self.energy = rt.zeros((3, count), rt.f32), rt.empty((2, count), rt.f32)
        self.advance(0.0)  # finds the first forces

    def advance(self, step: float = STEP) -> None:
        count = len(self.cell)
        drift.over(count)(self.atoms, self.box, self.force, self.cell, step)
        reorder.over(count)(self.atoms, self.cell, ops.argsort(self.cell), self.spare, self.starts)
        self.atoms, self.spare = self.spare, self.atoms
        kick.over(count)(self.atoms, self.box, self.starts, self.force, self.energy, step)

    def energies(self) -> np.ndarray:
        """An atom's mean kinetic and potential energy."""
        return self.energy.numpy().mean(axis=1, dtype=np.float64)

    def by_name(self, field: rt.Array) -> np.ndarray:
        """[atoms, 3], in the order that the atoms were given in."""
        return field.numpy().T[ops.argsort(self.atoms.name).numpy()]

    def fingerprint(self) -> str:
        state = self.by_name(self.atoms.place), self.by_name(self.atoms.velocity)
        return hashlib.sha256(np.stack(state).tobytes()).hexdigest()[:16]


def crystal(side: int, temperature: float = 1.44, seed: int = 0) -> Simulation:
    """A face-centred cubic crystal of `4 * side**3` atoms, with random velocities."""
    spacing = (4 / DENSITY) ** (1 / 3)
    corners = np.indices((side,) * 3).reshape(3, -1, 1).T
    faces = np.array([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]])[:, None] / 2
    place = (corners + faces + 0.25).reshape(-1, 3) * spacing
    velocity = np.random.default_rng(seed).normal(0, temperature**0.5, place.shape)
    return Simulation(place, velocity - velocity.mean(axis=0), side * spacing)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Melt a crystal of Lennard-Jones atoms.")
    parser.add_argument("--side", type=int, default=20, help="there are 4 * side**3 atoms")
    parser.add_argument("--steps", type=int, default=500)
    args = parser.parse_args(argv)
    if args.side < LEAST_SIDE or args.steps < 1:
        parser.error(f"--side must be at least {LEAST_SIDE}, and --steps positive")
    try:
        simulation = crystal(args.side)
        print("  step  temperature  energy per atom")
        start = time.perf_counter()
        for step in range(args.steps + 1):
            if step:
                simulation.advance()
            if step % 100 == 0 or step == args.steps:
                kinetic, potential = simulation.energies()
                print(f"{step:6}  {kinetic * 2 / 3:11.4f}  {kinetic + potential:15.5f}")
        seconds = time.perf_counter() - start
    except rt.Error as error:
        sys.exit(f"error: {error}")
    print(f"{args.steps:,} steps of {4 * args.side**3:,} atoms in {seconds:.1f} s")
    print(f"fingerprint {simulation.fingerprint()}")


if __name__ == "__main__":
    main()
