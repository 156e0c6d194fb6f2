"""The simulations on Warp's tape, which needs a new array for every value that it passes."""
# mypy: ignore-errors

import warp as wp

COURANT, DT, STATES = 0.2, 0.01, 16

Line = wp.array(dtype=float)
Grid = wp.array2d(dtype=float)
Batch = wp.array3d(dtype=float)
Points = wp.array(dtype=wp.vec3)


@wp.kernel
def wave_step(before: Grid, now: Grid, speed: Grid, following: Grid):
    y, x = wp.tid()
    around = now[wp.max(y - 1, 0), x] + now[wp.min(y + 1, now.shape[0] - 1), x]
    beside = now[y, wp.max(x - 1, 0)] + now[y, wp.min(x + 1, now.shape[1] - 1)]
    here, own = now[y, x], speed[y, x]
    bend = around + beside - 4.0 * here
    following[y, x] = 2.0 * here - before[y, x] + COURANT * own * own * bend


@wp.kernel
def pull(place: Points, ends: wp.array2d(dtype=int), rest: Line, stiffness: Line, force: Points):
    i = wp.tid()
    a, b = ends[i, 0], ends[i, 1]
    way = place[b] - place[a]
    tension = stiffness[i] * (1.0 - rest[i] / wp.length(way)) * way
    wp.atomic_add(force, a, tension)
    wp.atomic_sub(force, b, tension)


@wp.kernel
def move(place: Points, velocity: Points, force: Points, moved: Points, next_velocity: Points):
    i = wp.tid()
    moving = velocity[i] + DT * force[i]
    next_velocity[i] = moving
    moved[i] = place[i] + DT * moving


@wp.kernel
def scan_step(
    t: int,
    x: Batch,
    delta: Batch,
    a: Grid,
    b: Batch,
    c: Batch,
    states: wp.array4d(dtype=float),
    y: Batch,
):
    """One launch for each step, since Warp's adjoint of a run-time loop keeps no carried value."""
    n, d = wp.tid()
    step = delta[n, t, d]
    pushed, total = step * x[n, t, d], 0.0
    for s in range(STATES):
        state = wp.exp(step * a[d, s]) * states[t, n, d, s] + pushed * b[n, t, s]
        states[t + 1, n, d, s] = state
        total += state * c[n, t, s]
    y[n, t, d] = total


@wp.kernel
def squared_distance(result: Line, target: Line, loss: Line):
    i = wp.tid()
    gap = result[i] - target[i]
    wp.atomic_add(loss, 0, gap * gap)


def misfit(result, target):
    result, target = (x.view(wp.float32).flatten() for x in (result, target))
    loss = wp.zeros(1, requires_grad=True)
    wp.launch(squared_distance, result.size, [result, target], [loss])
    return loss


def wave(speed, start, seen, steps):
    before = now = start
    for _ in range(steps):
        following = wp.empty_like(start, requires_grad=True)
        wp.launch(wave_step, start.shape, [before, now, speed], [following])
        before, now = now, following
    return misfit(now, seen)


def springs(stiffness, velocity, place, ends, rest, target, steps):
    place, velocity = place.view(wp.vec3), velocity.view(wp.vec3)
    for _ in range(steps):
        force = wp.zeros_like(place, requires_grad=True)
        wp.launch(pull, len(ends), [place, ends, rest, stiffness], [force])
        moved = [wp.empty_like(place, requires_grad=True) for _ in range(2)]
        wp.launch(move, len(place), [place, velocity, force], moved)
        place, velocity = moved
    return misfit(place, target)


def scan(x, delta, a, b, c, target):
    batch, length, channels = x.shape
    states = wp.zeros((length + 1, batch, channels, STATES), requires_grad=True)
    y = wp.empty_like(x, requires_grad=True)
    for t in range(length):
        wp.launch(scan_step, (batch, channels), [t, x, delta, a, b, c], [states, y])
    return misfit(y, target)


def prepare(name, sources, others):
    wp.config.log_level = wp.LOG_WARNING
    wp.set_device("cpu")
    sources = [wp.array(x, requires_grad=True) for x in sources]
    others = [x if isinstance(x, int) else wp.array(x) for x in others]

    def run():
        for source in sources:
            source.grad.zero_()
        with wp.Tape() as tape:
            loss = globals()[name](*sources, *others)
        tape.backward(loss)
        return [source.grad.numpy() for source in sources]

    return run
